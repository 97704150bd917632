"""The health of compiled and sharded runs against values computed directly."""

import json
from pathlib import Path

import pytest
from direct_health import assert_agrees
from forked import run_ranks, write_program

from gradsan.findings.storage import read_report

pytestmark = pytest.mark.slow

PROGRAM = """
import json
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from direct_health import Direct

# The last layer has fewer rows than there are ranks.
net = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 7).requires_grad_(False), nn.ReLU(), nn.Linear(7, 1))
model = net
{wrap}
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
update = {update}
direct, losses = Direct(), []
for step in range(66):
    optimizer.zero_grad()
    loss = model(torch.randn(3, 4)).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 0.05)
    direct.before(net)
    update()
    direct.after()
    losses.append(loss.detach().clone())
losses = torch.stack(losses)
if dist.is_initialized():
    dist.all_reduce(losses.div_(dist.get_world_size()))
if not dist.is_initialized() or dist.get_rank() == 0:
    print(json.dumps([direct, losses.tolist()]))
if dist.is_initialized():
    dist.destroy_process_group()
"""
JOIN = 'dist.init_process_group("gloo")\n'
RESEED = "\ntorch.manual_seed(1 + dist.get_rank())"
SHARD = "for part in (net[0], net[4], net):\n    fully_shard(part, mesh=mesh)"
RANKS = {
    "fsdp2": (2, f'mesh = init_device_mesh("cpu", (2,))\n{SHARD}'),
    "hsdp": (4, f'mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copy", "shard"))\n{SHARD}'),
    "ddp": (2, "model = nn.parallel.DistributedDataParallel(net)"),
}


def assert_right(health, stdout):
    direct, losses = json.loads(stdout)
    assert health.steps[-1] > 50
    assert_agrees(health, direct)
    assert health.losses == {"AdamW": pytest.approx([losses[step] for step in health.steps], rel=1e-4)}
    assert [(each.name, each.size, each.state) for each in health.parameters[1:5]] == [
        ("net.0.bias", 7, "trained"),
        ("net.2.weight", 49, "frozen"),
        ("net.2.bias", 7, "frozen"),
        ("net.4.weight", 7, "trained"),
    ]


@pytest.mark.parametrize(
    ("wrap", "update"),
    [
        ("model = torch.compile(net)", "optimizer.step"),
        ('model = torch.compile(net, backend="aot_eager")', 'torch.compile(optimizer.step, backend="aot_eager")'),
    ],
    ids=["inductor", "compiled optimizer"],
)
def test_compiled(project, wrap, update):
    path = write_program(project.folder, PROGRAM.format(wrap=wrap, update=update))
    project.env["PYTHONPATH"] = str(Path(__file__).parents[1] / "support")
    done = project.run(path.name)
    assert done.returncode == 0, done.stderr
    assert_right(read_report(project.folder / "report.json").health, done.stdout)


@pytest.mark.parametrize("name", RANKS)
def test_ranks(tmp_path, name):
    count, wrap = RANKS[name]
    path = write_program(tmp_path, PROGRAM.format(wrap=JOIN + wrap + RESEED, update="optimizer.step"))
    outcome = run_ranks(path, count=count)
    assert (outcome.status, outcome.alarms, outcome.report.problems) == (0, [], []), outcome.stderr
    health = outcome.report.health
    assert (health.ranks, health.notes) == (list(range(count)), [])
    assert_right(health, outcome.stdout)
