"""Parameters that are trained in the end are no finding."""

import pytest
from forked import run_file, write_program


@pytest.mark.parametrize(
    ("ending", "rules"), [("torch.optim.SGD(head.parameters(), lr=0.01).step()", []), ("", ["not-optimized"])]
)
def test_an_update_after_the_last_pass_withdraws_the_warning(tmp_path, ending, rules):
    program = f"""
        body, head = nn.Linear(4, 4), nn.Linear(4, 1)
        optimizer = torch.optim.SGD(body.parameters(), lr=0.01)
        for step in range(12):
            optimizer.zero_grad()
            head(body(torch.randn(6, 4))).square().mean().backward()
            optimizer.step()
        {ending}
    """
    assert [finding.rule for finding in run_file(write_program(tmp_path, program)).alarms] == rules
