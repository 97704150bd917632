"""A large model soon stops paying for a hook on every node, and its NaN is still traced."""

from forked import marked_lines, run_file, write_program

PROGRAM = """
    table = nn.Embedding(100_000, 800, sparse=True, _weight=torch.zeros(100_000, 800))
    scale = nn.Parameter(torch.ones(800))
    optimizer = torch.optim.SGD([table.weight, scale], lr=0.01)
    for step in range(8):
        h = (table(torch.tensor([step])) + scale).square() * (step != 5)
        loss = h.sqrt().sum()  # guilty
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_a_large_model_still_has_its_singular_operation_proven(tmp_path):
    path = write_program(tmp_path, PROGRAM)
    [finding] = run_file(path).alarms
    assert (finding.rule, finding.step, finding.cause.inferred) == ("nonfinite-gradient", 5, False)
    assert [finding.cause.line] == marked_lines(path)
