"""Optimizers that never step, or that step with nothing to train."""

import pytest
from forked import marked_lines, run_file, write_program

LOOP = """
for step in range({steps}):
    {clear}
    net(torch.randn(6, 4, requires_grad={has_input})).square().mean().backward(){mark}
    {step}
"""


def loop(setup, *, steps=12, clear="optimizer.zero_grad()", step="optimizer.step()", mark="", has_input=False):
    text = LOOP.format(steps=steps, clear=clear, step=step, mark=mark, has_input=has_input)
    return "net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))\n" + setup + text


OWN = "optimizer = torch.optim.SGD(net.parameters(), lr=0.1)"
OTHER = "other = nn.Linear(3, 3)\noptimizer = torch.optim.SGD(other.parameters(), lr=0.1)  # guilty"
LOADED = "net.load_state_dict(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).state_dict())\n"
FAULTS = {
    "no step": loop(OWN, step="pass", mark="  # guilty"),
    "no step, but clipping": loop(OWN, step="nn.utils.clip_grad_norm_(net.parameters(), 1)", mark="  # guilty"),
    "no step, loaded": loop(LOADED + OWN, step="pass", mark="  # guilty"),
    "no step and no clearing": loop(OWN, steps=25, clear="pass", step="pass", mark="  # guilty"),
    "another model": loop(OTHER),
    "another model, loaded": loop(LOADED + OTHER),
    "frozen before": loop("net[1].requires_grad_(False)\n" + OWN.replace("net.", "net[1].") + "  # guilty"),
    "all frozen": loop(OWN + "\nnet.requires_grad_(False)  # guilty", has_input=True),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_run_in_which_no_weight_moves_is_one_warning(tmp_path, name):
    path = write_program(tmp_path, FAULTS[name])
    [finding] = run_file(path).alarms
    assert (finding.rule, [finding.cause.line]) == ("not-optimized", marked_lines(path))
    assert not any("requires_grad_(False)" in remedy.message for remedy in finding.remedies)


CORRECT = {
    "one long accumulation": loop(OWN, steps=70, clear="pass", step="pass") + "optimizer.step()",
    "a crash in the first accumulation": loop(OWN, steps=40, clear="pass", step="assert step < 35"),
    "gradients that are only measured": loop(OWN, step="print(net[0].weight.grad.norm())"),
    "a longer accumulation later": loop(
        OWN, steps=200, clear="pass", step="if step < 60 or step % 50 == 0: optimizer.step(); optimizer.zero_grad()"
    ),
    "fifty optimizers": """
        layers = [nn.Linear(2, 2) for _ in range(50)]
        optimizers = [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in layers]
        for step in range(6):
            sum(layer(torch.randn(3, 2)).square().mean() for layer in layers).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    """,
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_look_alike_gets_no_finding(tmp_path, name):
    assert run_file(write_program(tmp_path, CORRECT[name])).findings == []


def test_a_generator_that_is_never_stepped_does_not_make_the_critics_clearing_guilty(tmp_path):
    program = """
        maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(maker.parameters())
        for step in range(40):
            fake = maker(torch.randn(8, 2))
            first.zero_grad()
            (critic(fake.detach()) - critic(torch.randn(8, 2))).tanh().mean().backward()
            first.step()
            second.zero_grad()
            critic(fake).mean().backward()  # guilty
    """
    path = write_program(tmp_path, program)
    assert [(f.rule, f.cause.line) for f in run_file(path).alarms] == [("not-optimized", *marked_lines(path))]
