"""The IPython extension, in a real Jupyter kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples" / "five_mistakes.ipynb"
NET = """\
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 3)
        self.last = nn.Linear(3, 1)

    def forward(self, x):
        return self.last(self.first(x).tanh())"""
MODEL, OPTIMIZER = "model = Net()", "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"
TRAIN = """\
for step in range({}):
    optimizer.zero_grad()
    model(torch.randn(4, 2)).square().mean().backward()
    optimizer.step()"""
HIDDEN_WRITE = "y = x.exp()\ny.data.mul_(2)\ny.sum().backward()"


def shown(cell):
    texts = ["\n".join(output.get("traceback", [output.get("text", "")])) for output in cell.get("outputs", [])]
    return re.sub(r"\x1b\[[\d;]*m", "", "".join(texts))


def rules_in(text):
    return re.findall(r"^(?:error|warning|note)\[([\w-]+)\]", text, re.MULTILINE)


class Kernel:
    def __init__(self, client):
        self._client = client
        self.name = ""

    def run(self, source):
        """What the cell shows. Its name is left in `name`."""
        cells = self._client.nb.cells
        cells.append(nbformat.v4.new_code_cell(source))
        cell = self._client.execute_cell(cells[-1], len(cells) - 1)
        self.name = f"In[{cell.execution_count}]"
        self.outputs = cell.outputs
        return shown(cell)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    client = NotebookClient(nbformat.v4.new_notebook(), allow_errors=True, timeout=300)
    with client.setup_kernel(cwd=str(tmp_path_factory.mktemp("notebook"))):
        kernel = Kernel(client)
        kernel.run("import asyncio\nimport torch\nfrom torch import nn\ndef double(t):\n    return t.mul_(2)")
        assert kernel.run("%load_ext gradsan") == ""
        yield kernel


@pytest.fixture
def kernel(started):
    started.run("%gradsan off")
    assert started.run("%gradsan on\nx = torch.ones(3, requires_grad=True)") == ""
    return started


def test_a_story_spans_cells_and_quotes_the_text_that_ran(kernel):
    kernel.run("y = x.exp()")
    forward = kernel.name
    kernel.run("y = x.exp()\ny += 1")
    edited = kernel.name
    text = kernel.run("y.sum().backward()")
    assert rules_in(text) == ["saved-tensor-modified"]
    assert f"--> {edited}:2:1" in text and f"::: {kernel.name}:1:1" in text and forward not in text
    assert " 2 | y += 1" in text and " 1 + y = x.exp().clone()" in text


def test_a_function_is_quoted_as_it_was_when_it_ran(kernel):
    kernel.run("def bump(t):\n    t.add_(1)")
    old = kernel.name
    kernel.run("y = x.exp()\nbump(y)")
    kernel.run("def bump(t):\n    t.add_(7)")
    text = kernel.run("y.sum().backward()")
    assert f"{old}:2:5" in text and "t.add_(1)" in text and "t.add_(7)" not in text


def test_a_cell_from_before_loading_is_named(kernel):
    assert "In[1]:5:12" in kernel.run("double(x.exp()).sum().backward()")


@pytest.mark.parametrize("backward", ["loss.backward()", "(loss * 2).backward()"])
def test_a_backward_cell_run_again(kernel, backward):
    kernel.run("loss = x.exp().sum()")
    assert kernel.run(backward) == ""
    first = kernel.name
    for _ in range(3):
        text = kernel.run(backward)
        assert text.count("error[graph-freed]: this cell ran twice") == 1
        assert f"--> {first}:1:1" in text and f"::: {kernel.name}:1:1" in text
    report = kernel.run("%gradsan report")
    assert "gradsan: 1 error;" in report and "caught" not in report


def test_an_error_that_no_hook_sees_is_explained_each_time(kernel):
    for _ in range(4):
        assert rules_in(kernel.run("y = x * 2\ny.sum().backward()\ny.grad.sum()")) == ["non-leaf"]


def test_a_caught_error_is_only_a_note(kernel):
    assert kernel.run("try:\n    x.exp().add_(1).sum().backward()\nexcept RuntimeError:\n    pass") == ""
    assert "gradsan: 1 note;" in kernel.run("%gradsan report")


def test_a_silent_fault_is_shown_after_its_cell(kernel):
    assert rules_in(kernel.run(HIDDEN_WRITE)) == ["hidden-write"]
    assert kernel.run("x.exp().sum().backward()") == ""
    assert rules_in(kernel.run(HIDDEN_WRITE)) == ["hidden-write"]


@pytest.mark.parametrize(
    ("start", "line"),
    [("%env A=1\n", 3), ("await asyncio.sleep(0)\n", 3), ("%%time\n", 2), ("%%capture\n", 2)],
    ids=["line magic", "await", "time", "capture"],
)
def test_magics_and_await(kernel, start, line):
    text = kernel.run(start + HIDDEN_WRITE)
    assert f"--> {kernel.name}:{line}:1" in text and f" {line} | y.data.mul_(2)" in text


def test_rebuilding_is_no_fault_but_a_left_over_optimizer_is(kernel):
    kernel.run(NET)
    trial = "model(torch.randn(4, 2)).sum().backward()"
    for steps in (60, 4, 12):
        for cell in (MODEL, trial, MODEL, trial, OPTIMIZER, TRAIN.format(steps), OPTIMIZER, TRAIN.format(steps)):
            assert kernel.run(cell) == ""
    assert kernel.run("%gradsan report").startswith("gradsan: no findings;")
    for steps in (4, 60):
        kernel.run(OPTIMIZER)
        optimizer = kernel.name
        kernel.run(MODEL)
        model = kernel.name
        text = kernel.run(TRAIN.format(steps))
        assert rules_in(text) == ["not-optimized"]
        assert f"--> {model}:1:9" in text and f"the optimizer of {optimizer} is older" in text


def test_an_optimizer_that_was_replaced_before_it_stepped_is_no_fault(kernel):
    trials = "for _ in range(5):\n    model(torch.randn(4, 2)).sum().backward()"
    for cell in (NET, MODEL, OPTIMIZER, trials, MODEL, OPTIMIZER, TRAIN.format(10)):
        assert kernel.run(cell) == ""


def test_a_cell_after_long_training_is_watched_closely(kernel):
    for cell in (NET, MODEL, OPTIMIZER, TRAIN.format(100)):
        kernel.run(cell)
    text = kernel.run("y = x.exp()\ny += 1\ny.sum().backward()")
    assert rules_in(text) == ["saved-tensor-modified"] and "inferred" not in text


def test_the_health_is_drawn(kernel):
    for cell in (NET, MODEL, OPTIMIZER, TRAIN.format(5), "%gradsan health"):
        kernel.run(cell)
    [output] = kernel.outputs
    assert output["data"]["text/plain"].startswith("gradsan: health: both layers train")
    assert output["data"]["text/html"].startswith('<iframe title="training health"')


def test_off_unload_and_bad_usage(kernel):
    kernel.run(HIDDEN_WRITE)
    assert kernel.run("%gradsan off") == ""
    assert kernel.run(HIDDEN_WRITE) == ""
    assert rules_in(kernel.run("%gradsan report")) == ["hidden-write"]
    assert "use `%gradsan on`, `off`, `report` or `health`; it is off now" in kernel.run("%gradsan of")
    kernel.run("%gradsan on\n%unload_ext gradsan")
    assert kernel.run("print(torch._C._len_torch_function_stack())") == "0\n"
    assert "not found" in kernel.run("%gradsan on")
    kernel.run("%load_ext gradsan")
    assert rules_in(kernel.run(HIDDEN_WRITE)) == ["hidden-write"]


def test_the_example_shows_what_it_stores(tmp_path):
    notebook = nbformat.read(EXAMPLE, as_version=4)
    stored = [rules_in(shown(cell)) for cell in notebook.cells]
    five = ["saved-tensor-modified", "graph-freed", "gradient-cut", "graph-leak", "not-optimized"]
    assert [rules for rules in stored if rules] == [*([rule] for rule in five), five]
    assert not re.search(r"/(tmp|home|work|Users|usr)/", EXAMPLE.read_text())
    # Only the cells tagged `raises-exception` may raise.
    NotebookClient(notebook, timeout=300).execute(cwd=str(tmp_path))
    assert [rules_in(shown(cell)) for cell in notebook.cells] == stored
