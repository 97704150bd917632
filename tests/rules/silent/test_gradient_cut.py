"""The story of a cut fits the parameters behind it."""

import pytest
from forked import marked_lines, run_file, write_program

PROGRAM = """
    encoder, head = nn.Linear(4, 4, bias={bias}), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
    for step in range(20):
        h = encoder(torch.randn(8, 4)).detach()  # guilty
        optimizer.zero_grad()
        head(h).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("bias", "pronoun"), [(False, "it"), (True, "them")])
def test_one_parameter_is_not_spoken_of_as_several(tmp_path, bias, pronoun):
    path = write_program(tmp_path, PROGRAM.format(bias=bias))
    [finding] = run_file(path).alarms
    assert (finding.rule, [finding.cause.line]) == ("gradient-cut", marked_lines(path))
    assert f"the optimizer is meant to train {pronoun}'" in repr(finding.events)
    assert f"call `requires_grad_(False)` on {pronoun}'" in repr(finding.remedies)


PARTIAL = """
    body, head, side = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters(), *side.parameters()], lr=0.01)
    for step in range(5):
        h = body(torch.randn(8, 4))
        out = {}
        optimizer.zero_grad()
        (out.square().mean() + side(h).square().mean()).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("expression", "is_noted"),
    [
        ("head(h.detach())", True),
        ("head(h.detach()) - 1", True),
        ("head(h.detach()) + h", True),
        ("head(h + (h.round() - h).detach())", False),
        ("head(h + ((h * 4).round().clamp(-8, 7) / 4 - h).detach())", False),
        ("head(torch.add(h, torch.sub(h.sign(), h).detach()))", False),
    ],
)
def test_a_straight_through_estimator_is_known_by_its_data_flow(tmp_path, expression, is_noted):
    findings = run_file(write_program(tmp_path, PARTIAL.format(expression))).findings
    assert [(finding.rule, finding.severity) for finding in findings] == [("gradient-cut", "note")] * is_noted


def test_a_comment_changes_no_repair(tmp_path):
    program = PROGRAM.format(bias=True)
    plain, commented = (
        run_file(write_program(tmp_path, text)).alarms[0].remedies
        for text in (program, program.replace("# guilty", "# no numpy here, nor np.anything"))
    )
    assert any(remedy.changes for remedy in commented)
    assert [remedy.message for remedy in commented] == [remedy.message for remedy in plain]
