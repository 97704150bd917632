"""How often gradsan would make a device wait, counted on the CPU."""

import json

import pytest
from forked import marked_lines, run_file, write_program
from loops import BY_HAND, LATE, OPTIMIZERS, loop

from gradsan.session.schedule import FIRST_STEPS, PERIOD, WINDOW

METER = "import json\nfrom device_reads import Meter, capturing, pretend_device\nmeter, reads = Meter(), []"
ON_DEVICE = f"{METER}\npretend_device()"
COUNTED = {"last": "reads.append(meter.take())", "end": "print(json.dumps(reads))"}
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 1.0)"
SCALER = 'scaler = torch.amp.GradScaler("cpu", init_scale=128)'
SCALED = {
    "setup": SCALER,
    "backward": "scaler.scale(loss).backward()",
    "between": f"scaler.unscale_(optimizer)\n{CLIP}",
    "step": "scaler.step(optimizer)\nscaler.update()",
}
FUNCTION = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.x * grad
"""
CHECKPOINT = "loss = torch.utils.checkpoint.checkpoint(net, x.requires_grad_(), use_reentrant={}).square().mean()"
PROGRAMS = {
    "plain": {},
    **{name: {"optimizer": optimizer, "between": CLIP} for name, optimizer in OPTIMIZERS.items()},
    "by hand": {"optimizer": "", "step": BY_HAND},
    "scaler": SCALED,
    "fused scaler": dict(SCALED, optimizer=OPTIMIZERS["fused"]),
    "warm-up": {
        "setup": "rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 8, 1))",
        "step": "optimizer.step()\nrates.step()",
    },
    "autocast": {"loss": 'with torch.autocast("cpu"):\n    loss = F.cross_entropy(net(x), y)'},
    "half weights": {"prepare": "net.bfloat16()", "loss": "loss = F.cross_entropy(net(x.bfloat16()), y)"},
    "large layers": {"net": "nn.Sequential(nn.Linear(4, 3000), nn.ReLU(inplace=True), nn.Linear(3000, 3))"},
    "batch norm": {"net": "nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Linear(8, 3))"},
    "singular": {"loss": "loss = (net(x).square().sum(1) + 1).sqrt().log().mean()"},
    "log softmax": {"loss": "loss = F.nll_loss(net(x).log_softmax(1), y)"},
    "numpy": {"first": "x = torch.from_numpy(x.numpy().copy())"},
    "function": {"prepare": FUNCTION, "loss": "loss = Square.apply(net(x)).mean()"},
    "checkpoint": {"prepare": "import torch.utils.checkpoint", "loss": CHECKPOINT.format(False)},
    "reentrant checkpoint": {"prepare": "import torch.utils.checkpoint", "loss": CHECKPOINT.format(True)},
    "edited gradients": {"between": "for p in net.parameters():\n    p.grad.mul_(0.5).clamp_(-1, 1)"},
    "average": {
        "setup": "import copy\naverage = copy.deepcopy(net).requires_grad_(False).bfloat16()",
        "step": """
            optimizer.step()
            for old, new in zip(average.parameters(), net.parameters()):
                old.lerp_(new.detach().bfloat16(), 0.5)
        """,
    },
}
SEVERAL_PASSES = {
    "accumulation": dict(
        SCALED,
        loss="",
        backward="for part in range(4):\n    scaler.scale(F.cross_entropy(net(x + part), y) / 4).backward()",
    ),
    "gradient penalty": {
        "loss": """
            (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
            loss = F.cross_entropy(net(x), y) + slope.square().mean()
        """
    },
}
TRANSFORMER = dict(
    SCALED,
    net="""nn.Sequential(nn.Embedding(50, 32), nn.TransformerEncoder(
        nn.TransformerEncoderLayer(32, 4, 300, batch_first=True), 12), nn.ReLU(True), nn.Linear(32, 50))""",
    optimizer="torch.optim.AdamW(net.parameters(), lr=0.001)",
    setup=f"{SCALER}\nrates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)",
    first="x = torch.randint(50, (2, 8))",
    loss='with torch.autocast("cpu"):\n    loss = F.cross_entropy(net(x).flatten(0, 1), x.flatten())',
    step=f"{SCALED['step']}\nrates.step()",
)


def reads_in(folder, parts, steps, prelude):
    outcome = run_file(write_program(folder, f"{prelude}\n{loop(**parts, **COUNTED, steps=steps)}"))
    assert (outcome.status, outcome.alarms) == (0, []), outcome.stderr
    reads, coverage = json.loads(outcome.stdout.splitlines()[0]), outcome.coverage
    if prelude is ON_DEVICE:
        assert sum(map(bool, reads)) == steps * coverage.checked_closely / coverage.backward_passes
    return reads


def beyond(most, reads):
    return {step: each for step, each in enumerate(reads) if sum(each.values()) > most}


@pytest.mark.parametrize("name", PROGRAMS | SEVERAL_PASSES)
def test_a_close_step_waits_twice_at_most_and_a_light_one_never(tmp_path, name):
    reads = reads_in(tmp_path, (PROGRAMS | SEVERAL_PASSES)[name], FIRST_STEPS + 12, ON_DEVICE)
    assert beyond(2, reads) == {}
    assert all(reads[:FIRST_STEPS]) and not any(reads[-4:])


@pytest.mark.parametrize("prelude", [METER, ON_DEVICE], ids=["cpu", "device"])
def test_a_deep_transformer_waits_no_more_often(tmp_path, prelude):
    assert beyond(2, reads_in(tmp_path, TRANSFORMER, 4, prelude)) == {}


def test_the_steps_around_a_later_window_do_not_pay_for_it(tmp_path):
    reads = reads_in(tmp_path, PROGRAMS["batch norm"], PERIOD + 2 * WINDOW, ON_DEVICE)
    assert beyond(2, reads) == {}
    assert [step for step in beyond(0, reads) if step >= FIRST_STEPS] == list(range(PERIOD, PERIOD + WINDOW))


def test_light_steps_do_read_a_loss_and_a_gradient_on_the_cpu(tmp_path):
    reads = reads_in(tmp_path, {}, FIRST_STEPS + 8, METER)
    assert beyond(2, reads[:FIRST_STEPS]) == {}
    assert sorted(reads[-1]) == ["summaries.py:are_gradients_finite:tolist", "summaries.py:is_loss_finite:item"]


@pytest.mark.parametrize("name", PROGRAMS | SEVERAL_PASSES)
def test_nothing_is_read_or_computed_during_capture(tmp_path, name):
    parts = dict((PROGRAMS | SEVERAL_PASSES)[name], last="reads.append(meter.take() | meter.operations)")
    # Most sensors have questions open by then. The capture covers close steps, a window's end and light steps.
    start = "if step == 2: assert meter.operations; meter.operations.clear(); (block := capturing()).__enter__()"
    parts["first"] = f"{start}\n{parts.get('first', '')}"
    program = loop(**parts, steps=FIRST_STEPS + 4, end="block.__exit__(None, None, None)\nprint(json.dumps(reads[2:]))")
    outcome = run_file(write_program(tmp_path, f"{METER}\n{program}"), check_functions=True)
    assert (outcome.status, outcome.alarms) == (0, []), outcome.stderr
    assert beyond(0, json.loads(outcome.stdout.splitlines()[0])) == {}


@pytest.mark.parametrize("at", [2, LATE], ids=["close", "light"])
def test_the_replays_of_a_captured_pass_count_as_unseen(tmp_path, at):
    backward = f"with capturing() if step == {at} else nullcontext():\n    loss.backward()"
    imports = "from contextlib import nullcontext\nfrom device_reads import capturing"
    outcome = run_file(write_program(tmp_path, loop(prepare=imports, backward=backward, steps=at + 1)))
    assert (outcome.findings, outcome.coverage.unseen) == ([], ["the backward passes that a CUDA graph replays"])


@pytest.mark.parametrize("steps", [LATE + 2, PERIOD + 2], ids=["at the end", "at the next window"])
def test_a_nan_in_a_light_step_on_a_device_is_noticed_later(tmp_path, steps):
    program = loop(loss=f"loss = (net(x) * (step != {LATE})).square().sum().sqrt()", steps=steps)
    path = write_program(tmp_path, f"from device_reads import pretend_device\npretend_device()\n{program}")
    [alarm] = run_file(path).alarms
    assert (alarm.rule, alarm.watch_steps) == ("nonfinite-gradient", f"{FIRST_STEPS}:{min(steps, PERIOD)}")


@pytest.mark.parametrize("step", [1, 30], ids=["all nodes hooked", "risky nodes hooked"])
@pytest.mark.parametrize("part", [0, 2], ids=["first pass", "later pass"])
@pytest.mark.parametrize(
    ("term", "words"),
    [
        ("(out * scale).square().sum(1).sqrt()", "the derivative of `sqrt` is Inf at 0, in 6 of 6 elements"),
        ("(out * 0 + 2 * scale - 1).log()", "`log` is not finite at -1"),
    ],
    ids=["finite loss", "NaN loss"],
)
def test_a_nan_in_an_accumulated_pass_on_a_device_is_explained(tmp_path, step, part, term, words):
    # `log` has a finite derivative at -1, so the square is what carries its NaN into the gradients.
    backward = f"""
        for part in range(4):
            out, scale = net(x), float((step, part) != {step, part})
            term = {term}  # guilty
            (term.square() + term).mean().backward()
    """
    program = loop(loss="", backward=backward, between=CLIP, steps=step + 3)
    path = write_program(tmp_path, f"from device_reads import pretend_device\npretend_device()\n{program}")
    [alarm] = run_file(path).alarms
    assert (alarm.rule, [alarm.cause.line], alarm.step) == ("nonfinite-gradient", marked_lines(path), step)
    if step == 1 or part == 0 or "sqrt" in words:
        assert words in alarm.message
