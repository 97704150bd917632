"""Graphs that pile up within a step are reported only if no backward uses them."""

import textwrap

import pytest
from explained import explained
from forked import run_file, write_program


def test_predictions_collected_after_light_steps(tmp_path):
    program = """
        net = nn.Linear(4, 1)
        opt = torch.optim.SGD(net.parameters(), lr=.01)
        def validate():
            net.eval()
            preds = []
            for x in torch.rand(30, 8, 4):
                out = net(x)
                preds.append(out)  # guilty
            return torch.cat(preds).mean().item()
        for e in range(2):
            for t in range(100):
                opt.zero_grad()
                net(torch.rand(8, 4)).square().mean().backward()
                opt.step()
            validate()
    """
    told = explained(tmp_path, program, "graph-leak")
    assert told.headline.startswith("`preds` keeps the graphs of 30 forward passes")
    assert told.edits == [["preds.append(out.detach())"]]


def test_losses_summed_after_the_last_step(tmp_path):
    program = """
        net = nn.Linear(4, 1)
        opt = torch.optim.SGD(net.parameters(), lr=.01)
        for t in range(10):
            opt.zero_grad()
            net(torch.rand(8, 4)).square().mean().backward()
            opt.step()
        losses = []
        for x in torch.rand(30, 8, 4):
            losses.append(net(x).square().mean())  # guilty
        print(sum(losses) / 30)
    """
    told = explained(tmp_path, program, "graph-leak")
    assert told.finding.severity == "warning"


LOOK_ALIKES = {
    "summed for one backward": "total = sum(net(x).square().mean() for x in data)\ntotal.backward()",
    "the best of many": "torch.stack([net(x).square().mean() for x in data]).min().backward()",
    "summed as numbers": "seen = sum(net(x).square().mean().item() for x in data)",
    "summed with grad off": "with torch.no_grad():\n    seen = sum(net(x).square().mean() for x in data)",
    "logged while accumulating": """
        seen = 0
        for x in data:
            loss = net(x).square().mean()
            loss.backward()
            seen += loss * len(x)
    """,
    "the time steps of one batch": """
        h, seen = torch.zeros(8, 4), 0
        for x in data:
            h = net(x + h).tanh()
            seen += h.mean()
    """,
    "the sizes of the weights": "seen = sum(net.weight.norm(p + 1) for p in range(30))",
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(tmp_path, name):
    program = f"""
net, data = nn.Linear(4, 4), torch.rand(30, 8, 4)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for step in range(4):
    optimizer.zero_grad()
{textwrap.indent(textwrap.dedent(LOOK_ALIKES[name]), "    ")}
    net(data[0]).square().mean().backward()
    optimizer.step()
"""
    outcome = run_file(write_program(tmp_path, program))
    assert (outcome.status, outcome.findings) == (0, []), outcome.stderr
