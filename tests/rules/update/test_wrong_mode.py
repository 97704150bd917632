import pytest
from forked import marked_lines, run_file, write_program
from loops import BY_HAND, LATE, OPTIMIZERS, assert_noted, assert_quiet, assert_told, loop

DROPPING = "nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))"


def evaluation(at, mark="", then="pass"):
    return f"if step == {at}:\n    net.eval(){mark}\n    with torch.no_grad():\n        net(x).argmax(1)\n    {then}"


FAULTS = {
    **{
        name: (
            loop(net=DROPPING, optimizer=optimizer, last=evaluation(3, "  # guilty")),
            "is trained with dropout and batch norm off",
            [["net.train()"]],
        )
        for name, optimizer in OPTIMIZERS.items()
    },
    "by hand": (loop(net=DROPPING, optimizer="", step=BY_HAND, last=evaluation(3, "  # guilty")), "stays in eval mode"),
    "late": (loop(net=DROPPING, steps=LATE + 12, last=evaluation(LATE, "  # guilty")), "stays in eval mode"),
}
NOTES = {
    "functional dropout": (
        loop(
            net="nn.Linear(4, 3)",
            prepare="net.forward = lambda x: F.dropout(F.linear(x, net.weight, net.bias))  # guilty",
            last=evaluation(3, then="net.train()"),
        ),
        "this dropout stays on",
    ),
    "frozen statistics": (
        loop(net=DROPPING, prepare="net[:2].requires_grad_(False)  # guilty"),
        "running statistics still move",
    ),
    "never switched": (
        loop(
            net=DROPPING.replace("nn.BatchNorm1d(8), ", ""), end="with torch.no_grad():\n    net(x).argmax(1)  # guilty"
        ),
        "`eval()` is never called",
    ),
}
CORRECT = {
    "switched back": loop(net=DROPPING, last=evaluation(3, then="net.train()")),
    "switched back in each step": loop(net=DROPPING, first="net.train()", last=evaluation(3)),
    "tuned in eval mode": loop(net=DROPPING, prepare="net.eval()"),
    "batch norm is held": loop(
        net=DROPPING, prepare="net[1].eval()", last=evaluation(3, then="net.train(); net[1].eval()")
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_told(tmp_path, name):
    assert_told(tmp_path, "wrong-mode", *FAULTS[name])


@pytest.mark.parametrize("name", NOTES)
def test_what_may_be_meant_gets_a_note(tmp_path, name):
    assert_noted(tmp_path, "wrong-mode", *NOTES[name])


@pytest.mark.parametrize("name", CORRECT)
def test_a_look_alike_is_left_alone(tmp_path, name):
    assert_quiet(tmp_path, CORRECT[name])


# On a CPU, a hook refuses as cuDNN does.
RECURRENT = """
def refuse(grad):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")
def like_cudnn(layer, args, result):
    if not layer.training and result[0].requires_grad:
        result[0].register_hook(refuse)
net, other = nn.{kind}(3, 3), nn.GRU(3, 3)
net.register_forward_hook(like_cudnn)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
for step in range(130):
    net.train(step != {at})  # guilty
    other.train().eval()
    with torch.no_grad():
        x = other(torch.randn(4, 3))[0]
    optimizer.zero_grad()
    net(x)[0].square().mean().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("kind", "at"), [("LSTM", 3), ("GRU", 3), ("RNN", 3), ("LSTM", LATE)])
def test_the_switch_behind_a_refused_recurrent_layer_is_named(tmp_path, kind, at):
    path = write_program(tmp_path, RECURRENT.format(kind=kind, at=at))
    [found] = run_file(path).alarms
    assert (found.rule, found.severity, found.cause.line) == ("wrong-mode", "error", *marked_lines(path))
    assert "`net` runs in eval mode" in found.message
    assert found.cause.inferred == (at == LATE)
