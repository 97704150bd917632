"""What comparing ranks costs.

python benchmarks/ranks.py merge     time and size of `gradsan report` on up to 1,024 simulated reports
python benchmarks/ranks.py step      a step of a two-rank DDP run, plain and watched
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gradsan.findings.model import Coverage, Place
from gradsan.findings.report import Process, Report
from gradsan.findings.storage import write_report
from gradsan.findings.traces import WIDTH, Act, Sample, Trace, Weight

WEIGHTS, STEPS, FAULTY_STEP = 100, 48, 20
# Each prints the processor time and the wall time of a step, over a stretch with the usual share of close steps.
PROGRAM = """
import sys, time, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
if sys.argv[1] == "mlp":
    net, x = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)), torch.randn(64, 256)
else:
    net, x = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), torch.randn(8, 32, 64)
model = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(900):
    if step == 100:
        began = time.process_time(), time.perf_counter()
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
if dist.get_rank() == 0:
    print([(time.process_time() - began[0]) / 800, (time.perf_counter() - began[1]) / 800])
time.sleep(0.5)
dist.destroy_process_group()
"""


def simulated(rank, world):
    """The report of a machine with one rank. Every eighth rank writes to its weights in one step."""
    peers, is_faulty = f"0-{world - 1}", rank % 8 == 7

    def row(step, salt):
        return random.Random(f"{step} {salt}").randbytes(WEIGHTS * WIDTH // 2).hex()

    def line(number, text):
        return Place("train.py", number, source=(text,))

    made = line(10, "model = Net()")
    weights = [Weight(f"model.layers.{at}.weight", "float32[8, 8]", made, "ddp", peers) for at in range(WEIGHTS)]
    every = f"0-{WEIGHTS - 1}"
    acts = [Act("synced", line(20, "loss.backward()"), every), Act("step", line(21, "optimizer.step()"), every)]
    acts += [Act("write", line(23, "model.load_state_dict(best)"), every)] * is_faulty
    samples = []
    for step in range(STEPS):
        done = (0, 1, 2) if is_faulty and step == FAULTY_STEP + 1 else (0, 1) if step else ()
        ours = row(step, rank if is_faulty and step > FAULTY_STEP else "")
        samples.append(Sample(step, step, {peers: step}, ours, row(step, "g"), row(step, "g"), acts=done))
    coverage = Coverage(STEPS, STEPS, STEPS)
    trace = Trace("job", rank, world, weights, acts, samples)
    return Report(findings=[], coverage=coverage, processes=[Process(rank, rank, coverage)], traces=[trace])


def merge():
    print("| Reports | Each | Merged | Seconds | Lines on the terminal |\n| --- | --- | --- | --- | --- |")
    for world in (64, 256, 1024):
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{rank}.json") for rank in range(world)]
            for rank, path in enumerate(paths):
                write_report(simulated(rank, world), path)
            merged, began = Path(folder, "merged.json"), time.perf_counter()
            command = [sys.executable, "-m", "gradsan", "report", "--json", merged, *paths]
            text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            seconds, sizes = time.perf_counter() - began, [path.stat().st_size for path in (paths[0], merged)]
        lines = len(text.splitlines())
        print(f"| {world:,} | {sizes[0] / 1e3:.0f} kB | {sizes[1] / 1e6:.1f} MB | {seconds:.1f} | {lines} |")
    print(f"\n{text}")


def step(pairs):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(PROGRAM)

        def times(model, *launcher):
            command = [*launcher, *torchrun, "--nproc-per-node", "2", "train.py", model]
            return json.loads(subprocess.run(command, cwd=folder, env=env, capture_output=True, check=True).stdout)

        for model in ("mlp", "transformer"):
            runs = [(times(model), times(model, sys.executable, "-m", "gradsan", "run", "--")) for _ in range(pairs)]
            for at, clock in enumerate(("processor", "wall")):
                ratios = sorted(watched[at] / plain[at] for plain, watched in runs)
                plain = statistics.median(plain[at] for plain, _ in runs)
                spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
                print(f"{model}, {clock} time: {plain * 1e3:.2f} ms, {statistics.median(ratios):.3f}x ({spread})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("merge", "step"))
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    merge() if options.what == "merge" else step(options.pairs)
