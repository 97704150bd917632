"""The help for uncleared gradients fits the way they are applied."""

from forked import run_file, write_program

PROGRAM = """
    weight = torch.ones(4, requires_grad=True)
    for step in range(10):
        (weight * torch.randn(4)).square().sum().backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad
"""


def test_a_hand_written_update_is_told_to_clear_its_own_gradients(tmp_path):
    [finding] = run_file(write_program(tmp_path, PROGRAM)).alarms
    assert finding.rule == "stale-gradient"
    assert "set `.grad = None`" in repr(finding.remedies)
    assert run_file(write_program(tmp_path, PROGRAM + "        weight.grad = None\n")).findings == []
