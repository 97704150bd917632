"""What comparing ranks costs.

python benchmarks/ranks.py merge     time and size of `gradsan report` on up to 1,024 simulated reports
python benchmarks/ranks.py step      a step of a two-rank DDP run, plain and watched
"""

import argparse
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
from gradsan.settings import Settings

WEIGHTS, STEPS, FAULTY_STEP = 100, 48, 20
CLOSE_STEPS, LIGHT_STEPS = 10, 32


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


def timed(kind, watcher):
    """The processor time of a close step and of a light one, in a new DDP model's training."""
    import torch
    from torch import nn

    if watcher:
        watcher.start()
    if kind == "MLP":
        net, x = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)), torch.randn(64, 256)
    else:
        net, x = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), torch.randn(8, 64, 128)
    model = nn.parallel.DistributedDataParallel(net)
    optimizer, clock = torch.optim.AdamW(model.parameters()), []
    for _ in range(CLOSE_STEPS + LIGHT_STEPS + 4):
        clock.append(time.process_time())
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    if watcher:
        watcher.stop()
    return (clock[CLOSE_STEPS - 1] - clock[3]) / (CLOSE_STEPS - 4), (clock[-1] - clock[-1 - LIGHT_STEPS]) / LIGHT_STEPS


def step(rank, folder, pairs):
    """Plain and watched stretches alternate in the same two processes, so that a busy machine slows both."""
    import torch.distributed as dist

    from gradsan.launch.crashes import ProcessWatcher
    from gradsan.launch.sink import SpoolSink
    from gradsan.session.schedule import PERIOD, WINDOW

    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    settings, share = Settings(watch_steps=(0, CLOSE_STEPS - 1)), WINDOW / PERIOD
    for kind in ("MLP", "transformer"):
        runs = [(timed(kind, None), timed(kind, ProcessWatcher(settings, SpoolSink(folder)))) for _ in range(pairs)]
        close, light = (statistics.median(watched[at] / plain[1] for plain, watched in runs) for at in range(2))
        plain, whole = statistics.median(plain[1] for plain, _ in runs), share * close + (1 - share) * light
        if rank == 0:
            print(f"{kind}, {plain * 1e3:.1f} ms a step: close {close:.2f}x, light {light:.3f}x, in all {whole:.3f}x")
    time.sleep(0.5)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("merge", "step"))
    parser.add_argument("--pairs", type=int, default=9)
    options = parser.parse_args()
    if options.what == "merge":
        merge()
    else:
        os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
        from torch.multiprocessing import spawn

        with tempfile.TemporaryDirectory() as scratch:
            spawn(step, (scratch, options.pairs), nprocs=2)
