"""What 20 findings in a file of 10,000 lines add to a run: `python benchmarks/large_file.py`.

Each program is compared with a twin of the same length that has no fault, both under `gradsan run`. The times are
medians of the differences, and the CPU time is that of all processes.

Parsing costs by the syntax node. These files have 5 a line; PyTorch's `_meta_registrations.py` and the `trainer.py` of
Transformers have 3 to 4.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from textwrap import indent

LINES, FINDINGS = 10_000, 20
LIMIT_SECONDS = 2.0
START = "import torch\nfrom torch import nn\nlayer = nn.Linear(4, 4)\nx, count, loss = torch.ones(4), 0, 0\n"


def piece(number, write):
    """One 20th of the file: mostly arithmetic on Python numbers, which runs in no time, and one write."""
    lines = ["# Step {at}.", "n{number}_{at} = max(count, {at})", "count = count % 11 + {at}", "low = min(count, 7)"]
    filler = [lines[at % 4].format(number=number, at=at) + "\n" for at in range(LINES // FINDINGS - 3)]
    return "".join(filler) + f"h = torch.sigmoid(layer(x) * {number + 1})\n{write}\nloss = loss + h.sum()\n"


def programs(write):
    pieces = [piece(number, write) for number in range(FINDINGS)]
    body = [indent(f"{each}return loss\n", "    ") for each in pieces]
    functions = "".join(f"def part{at}(count, loss):\n{each}" for at, each in enumerate(body))
    methods = indent(functions.replace("(count, loss)", "(self, count, loss)"), "    ")
    calls = "".join(f"loss = {{0}}part{at}(count, loss)\n" for at in range(FINDINGS))
    whole = indent("".join(pieces), "    ")
    return {
        "20 functions": f"{START}{functions}{calls.format('')}loss.backward()\n",
        "one class": f"{START}class Model:\n{methods}model = Model()\n{calls.format('model.')}loss.backward()\n",
        "one function": f"{START}def main(count, loss):\n{whole}    loss.backward()\nmain(count, loss)\n",
        "module code": f"{START}{''.join(pieces)}loss.backward()\n",
    }


def run(folder, text, expected):
    """Wall and CPU seconds."""
    (folder / "train.py").write_text(text)
    command = [sys.executable, "-m", "gradsan", "run", "train.py"]
    began, used = time.perf_counter(), os.times()
    said = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False).stderr
    wall, now = time.perf_counter() - began, os.times()
    findings, edits = said.count("error[saved-tensor-modified]"), len(re.findall(r"\d \+ +h = h \+ x", said))
    if (findings, edits) != (expected, expected):
        sys.exit(f"expected {expected} findings with edits, got {findings} findings and {edits} edits:\n{said}")
    return wall, now.children_user + now.children_system - used.children_user - used.children_system


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    faulty, right = programs("h += x"), programs("h = h + x")
    print("| The file is | Added wall time | Added CPU time |\n| --- | --- | --- |")
    worst = 0.0
    with tempfile.TemporaryDirectory() as name:
        for shape, text in faulty.items():
            pairs = [(run(Path(name), text, FINDINGS), run(Path(name), right[shape], 0)) for _ in range(repeats)]
            wall, cpu = (statistics.median(ours[at] - theirs[at] for ours, theirs in pairs) for at in (0, 1))
            print(f"| {shape} | {wall:.2f} s | {cpu:.2f} s |", flush=True)
            worst = max(worst, wall)
    if worst >= LIMIT_SECONDS:
        sys.exit(f"the findings add more than {LIMIT_SECONDS:.0f} s")


if __name__ == "__main__":
    main()
