"""Real workers, each with its own watcher, end in one merged report."""

import sys

import pytest
from forked import ranks_path

WORKER = """
    import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

    def work(rank=None, store=None):
        dist.init_process_group("gloo", **({"init_method": store, "rank": rank, "world_size": 2} if store else {}))
        h = torch.ones(3, requires_grad=True).sigmoid()
        h += 1
        try:
            h.sum().backward()
        finally:
            dist.barrier()  # or the launcher ends one rank as soon as the other fails

    if __name__ == "__main__":
        if sys.argv[1:]:
            mp.start_processes(work, (sys.argv[2],), nprocs=2, start_method=sys.argv[1])
        else:
            work()
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


@pytest.mark.parametrize("how", ["torchrun", pytest.param("spawn", marks=pytest.mark.slow), "fork"])
def test_same_fault_on_two_ranks_is_one_finding(project, how):
    project.write("train.py", WORKER)
    project.env["PYTHONPATH"] = ranks_path()
    args = [*TORCHRUN, "train.py"] if how == "torchrun" else ["train.py", how, (project.folder / "store").as_uri()]
    done = project.run("--", sys.executable, *args)
    found = [(row["rule"], row["severity"], row["cause"]["line"], row["ranks"]) for row in project.report["findings"]]
    assert found == [("saved-tensor-modified", "error", 7, [0, 1])], done.stderr
    assert done.returncode == 1
    assert project.report["coverage"]["backward_passes"] == 2
