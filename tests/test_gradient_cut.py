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
