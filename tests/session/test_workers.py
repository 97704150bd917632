"""Child processes that do not train leave the close tier. Those that do are watched as any program is."""

import json

import pytest
from forked import marked_lines

PROGRAM = """
    import json, sys
    import torch
    from torch import nn
    from torch.utils.data import DataLoader
    from gradsan.session import workers
    from gradsan.session.watcher import active_monitor

    def state():
        has_mode = torch.overrides.has_torch_function_unary(torch.ones(1))
        return "unwatched" if active_monitor() is None else "close" if has_mode else "light"

    def prepare(x=None):
        x = torch.ones(2) if x is None else x
        for _ in range(3 * workers.IDLE_CALLS):
            x = x * 1
        return state()

    def prepare_with_model():
        workers.CALLS_KEPT = 5 * workers.IDLE_CALLS
        model = nn.Linear(2, 2)
        return prepare(model(torch.ones(2))), prepare(model(torch.ones(2)))

    def train():
        before = prepare()
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        workers.CALLS_KEPT = 0
        after = prepare()
        hidden = model(torch.ones(2)).exp()
        hidden.data.mul_(2)  # guilty
        hidden.sum().backward()
        optimizer.step()
        return before, after, sys.gettrace()

    class States(torch.utils.data.Dataset):
        def __getitem__(self, index):
            return state()

    if __name__ == "__main__":
        # The parent's training does not count in a forked child.
        torch.ones(1, requires_grad=True).backward() if sys.argv[1] == "fork" else None
        context = torch.multiprocessing.get_context(sys.argv[1])
        loader = DataLoader(States(), None, sampler=[0], num_workers=1, multiprocessing_context=context)
        states = {"main": prepare(), "loader": list(loader)}
        pool = context.Pool(1)
        states["pool"] = pool.apply(prepare)
        states["trainer"] = pool.apply(train)
        pool.close()
        pool.join()
        with context.Pool(1) as pool:
            states["model"] = pool.apply(prepare_with_model)
        print(json.dumps(states))
"""


@pytest.mark.parametrize(
    "method", ["spawn", *(pytest.param(m, marks=pytest.mark.slow) for m in ("fork", "forkserver"))]
)
def test_only_children_that_train_stay_close(method, project):
    path = project.write("train.py", PROGRAM)
    done = project.run("train.py", method)
    assert json.loads(done.stdout or "null") == {
        "main": "close",
        "loader": ["unwatched"],
        "pool": "light",
        "trainer": ["light", "close", None],
        "model": ["close", "light"],
    }, done.stderr
    [finding] = project.report["findings"]
    assert (finding["rule"], finding["cause"]["line"]) == ("hidden-write", *marked_lines(path))
    assert "to confirm" not in done.stderr and "inferred" not in done.stderr


@pytest.mark.slow
def test_every_step_keeps_a_pool_close(project):
    project.write("train.py", PROGRAM)
    assert json.loads(project.run("--every-step", "train.py", "fork").stdout)["pool"] == "close"


@pytest.mark.slow
def test_a_spawned_loader_worker_with_two_watchers_ends_quietly(project):
    program = """
        import gradsan, torch
        gradsan.enable()
        if __name__ == "__main__":
            print(list(torch.utils.data.DataLoader([7], num_workers=1, multiprocessing_context="spawn")))
    """
    project.write("train.py", program)
    done = project.run("train.py")
    assert done.stdout == "[tensor([7])]\n" and "Traceback" not in done.stderr, done.stderr
