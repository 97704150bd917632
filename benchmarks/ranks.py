"""The time and size of `gradsan report` on up to 1,024 simulated reports."""

import random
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


if __name__ == "__main__":
    merge()
