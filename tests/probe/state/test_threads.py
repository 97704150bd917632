"""Other threads neither crash a watched program nor blind gradsan. Events force each interleaving."""

import pytest
from forked import marked_lines, run_file, write_program

from gradsan.history.log import Recent

TOOLS = """
import threading

def in_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    return thread

def build():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)

def train(model, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(6, 4)).square().mean().backward()
        optimizer.step()
"""

# Reading a `.grad` while another thread clears it is a use after free, so one such read is a failure.
SPY = """
owners, foreign_reads = {}, []

def read_grad(tensor):
    if owners.get(id(tensor), threading.get_ident()) != threading.get_ident():
        foreign_reads.append(tensor)
    return torch.Tensor.grad.__get__(tensor)

nn.Parameter.grad = property(read_grad, torch.Tensor.grad.__set__)

def own(model):
    owners.update({id(parameter): threading.get_ident() for parameter in model.parameters()})
    return model
"""


def run(folder, text, **settings):
    path = write_program(folder, TOOLS + text)
    outcome = run_file(path, **settings)
    assert "Traceback" not in outcome.stderr or outcome.status, outcome.stderr
    assert [finding.cause.line for finding in outcome.alarms] == marked_lines(path), outcome.stderr
    return outcome


@pytest.mark.parametrize("head_start", [1, 60], ids=["together", "after light steps"])
@pytest.mark.parametrize(
    "loss",
    [
        "model(x).square().mean()",
        "spare(model(x)).square().mean()  # its parameters are in no optimizer",
        "(model(x) + spare.bias.round()).square().mean()  # a cut with a zero derivative",
        "(model(x) * 0).sqrt().mean()  # each gradient is NaN, and none is applied",
    ],
    ids=["plain", "not optimized", "flat", "nan"],
)
def test_no_thread_reads_the_gradients_of_another(tmp_path, loss, head_start):
    program = f"""{SPY}
turns = [threading.Semaphore(1), threading.Semaphore(0)]
done = threading.Barrier(2)

def work(number, head_start):
    for turn in range(30):
        turns[number].acquire()
        if turn == 0:
            model, spare = own(build()[0]), own(nn.Linear(1, 1))
            optimizer = torch.optim.SGD([*model.parameters(), spare.bias], lr=0.01)
        for step in range(1 if turn else head_start):
            x = torch.randn(6, 4)
            loss = {loss}
            optimizer.zero_grad()
            loss.backward()
            if torch.isfinite(model[0].weight.grad).all():
                optimizer.step()
        turns[1 - number].release()
    done.wait()

for thread in [in_thread(work, 0, {head_start}), in_thread(work, 1, 1)]:
    thread.join()
print("RESULT", len(foreign_reads))
"""
    outcome = run_file(write_program(tmp_path, TOOLS + program))
    assert (outcome.result, outcome.stderr.count("Traceback")) == (["0"], 0), outcome.stderr
    assert outcome.coverage.backward_passes == 59 + head_start


def test_a_thread_may_begin_its_first_pass_during_a_light_one(tmp_path):
    outcome = run(
        tmp_path,
        """
began, may_end, threads = threading.Event(), threading.Event(), []

def other():
    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda grad: began.set() or may_end.wait() and None)
    x.sum().backward()
    print("RESULT", x.grad.sum().item())

def on_gradient(grad):
    passes.append(None)
    if len(passes) == 70:
        threads.append(in_thread(other))
        began.wait()

passes, (model, optimizer) = [], build()
model[0].bias.register_hook(on_gradient)
train(model, optimizer, 70)
may_end.set()
threads[0].join()
""",
    )
    assert outcome.result == ["2.0"]


def test_a_hand_written_update_counts_while_another_thread_steps(tmp_path):
    outcome = run(
        tmp_path,
        """
stepping, may_end = threading.Event(), threading.Event()
model, optimizer = build()
optimizer.register_step_pre_hook(lambda *_: stepping.set() or may_end.wait() and None)
thread = in_thread(train, model, optimizer, 1)
stepping.wait()
weight = torch.ones(3, requires_grad=True)
for step in range(6):
    weight.square().sum().backward()  # guilty
    with torch.no_grad():
        weight -= 0.1 * weight.grad
may_end.set()
thread.join()
""",
    )
    assert outcome.alarms[0].rule == "stale-gradient"


def test_a_log_can_grow_while_it_is_read():
    log = Recent(3)
    log.extend("abc")
    for order in (iter, reversed):
        before = list(order(log))
        assert [log.append(item.upper()) or item for item in order(log)] == before
    assert (list(log), log[-1], len(log)) == (["C", "B", "A"], "A", 3)


def test_a_heap_scan_does_not_hold_the_tuple_that_a_thread_is_building(tmp_path):
    """Python refuses to resize a tuple that something else refers to."""
    outcome = run(
        tmp_path,
        """
building, may_end = threading.Event(), threading.Event()

def items():
    yield []
    building.set()
    may_end.wait()

class Late(nn.Module):
    @property
    def __dict__(self):
        may_end.set()
        thread.join()
        return {}

late = Late.__new__(Late)
thread = in_thread(lambda: print("RESULT", len(tuple(items()))))
building.wait()
model, optimizer = build()
for step in range(6):
    model(torch.randn(6, 4)).square().mean().backward()  # guilty
    optimizer.step()
assert may_end.is_set()
""",
    )
    assert (outcome.status, outcome.result) == (0, ["1"])


def test_checking_a_function_hides_no_pass_of_another_thread(tmp_path):
    outcome = run(
        tmp_path,
        """
from gradsan.probe.sensors import function_checks

class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad

checking, may_end = threading.Event(), threading.Event()
compare = function_checks.compare
function_checks.compare = lambda *args: checking.set() or may_end.wait() and compare(*args)
thread = in_thread(lambda: Double.apply(torch.ones(3, requires_grad=True)).sum().backward())
assert checking.wait(60)
train(*build(), 5)
may_end.set()
thread.join()
""",
        check_functions=True,
    )
    assert (outcome.status, outcome.coverage.backward_passes) == (0, 6), outcome.coverage.unseen


def test_a_story_has_no_line_of_another_thread(tmp_path):
    """Each thread numbers its nodes from 0."""
    outcome = run(
        tmp_path,
        """
def other():
    torch.ones(3, requires_grad=True).cos().cos().sum().backward()

def faulty():
    h = torch.ones(3, requires_grad=True).neg().exp()  # on PyTorch 2.9, a thread's first node is not inspected
    h += 1  # guilty
    in_thread(other).join()
    h.sum().backward()

from concurrent.futures import ThreadPoolExecutor
ThreadPoolExecutor().submit(faulty).result()
""",
    )
    [finding] = outcome.alarms
    assert [event.place.line - finding.cause.line for event in finding.events] == [-1, 0, 2]


def test_errors_in_two_threads_at_once_are_each_explained_once(tmp_path):
    outcome = run(
        tmp_path,
        """
from concurrent.futures import ThreadPoolExecutor
from gradsan.probe.record.failures import Failures

# Both errors pass the innermost hook before either reaches the next.
together, in_backward = threading.Barrier(2, timeout=60), Failures.in_backward
Failures.in_backward = lambda *args: in_backward(*args) or together.wait()

def faulty():
    x, w = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    y = x.detach() * w  # guilty
    torch.autograd.grad(y.sum(), x)

with ThreadPoolExecutor(2) as pool:
    errors = [future.exception() for future in [pool.submit(faulty), pool.submit(faulty)]]
raise errors[0]
""",
    )
    assert [finding.rule for finding in outcome.findings] == ["unused-input"]
