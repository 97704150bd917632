"""What gradsan costs on a GPU, against plain PyTorch and anomaly mode.

Each variant of a workload runs in a process of its own. The plain and the watched one take turns of a few steps, timed
on the clock. The workloads are sized for a card of 80 GB.
"""

import argparse
import json
import statistics
import subprocess
import sys

import gpu_workloads
from gpu_workloads import BLOCK, WORKLOADS

# In blocks: steps that are close and past the warm-up, and steps that are light.
EARLY, LATE = slice(8 // BLOCK, 40 // BLOCK), slice(60 // BLOCK, None)
ANOMALY_BLOCKS = 20 // BLOCK


class Trainer:
    def __init__(self, name, device, variant):
        launcher = ["-m", "gradsan", "run"] if variant == "watched" else []
        command = [sys.executable, *launcher, gpu_workloads.__file__, name, device, variant]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.seconds, self.peak = [], 0

    def answer(self):
        return self.process.stdout.readline() or sys.exit(f"{' '.join(self.process.args)} ended early")

    def take_turn(self):
        print(file=self.process.stdin, flush=True)
        seconds, self.peak = json.loads(self.answer())
        self.seconds.append(seconds)

    def step_ms(self, blocks):
        return statistics.median(self.seconds[blocks]) * 1000 / BLOCK


def race(trainers, blocks):
    for _ in range(blocks):
        for trainer in trainers:
            trainer.take_turn()
    for trainer in trainers:
        trainer.process.communicate()


def measure(name, plain, watched, anomaly):
    race([anomaly], ANOMALY_BLOCKS)
    race([plain, watched], WORKLOADS[name][2] // BLOCK)
    ratios = {
        "anomaly mode": anomaly.step_ms(EARLY) / plain.step_ms(EARLY),
        "close": watched.step_ms(EARLY) / plain.step_ms(EARLY),
        "light": watched.step_ms(LATE) / plain.step_ms(LATE),
        "whole run": sum(watched.seconds) / sum(plain.seconds),
    }
    said = "; ".join(f"{what} {ratio:.2f}" for what, ratio in ratios.items())
    print(
        f"{name}: plain {plain.step_ms(LATE):.1f} ms; {said}; peak memory {watched.peak / plain.peak:.3f}", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    if unknown := set(options.names).difference(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    # All start at once, since importing takes longer than training.
    teams = {
        name: [Trainer(name, options.device, variant) for variant in ("plain", "watched", "anomaly")]
        for name in options.names or WORKLOADS
    }
    for team in teams.values():
        for trainer in team:
            trainer.answer()
    for name, team in teams.items():
        measure(name, *team)


if __name__ == "__main__":
    main()
