"""Runs `gradsan compare` with forked runs, which need not import torch."""

import os
import sys
from pathlib import Path

from forked import ranks_path, write_program
from forked_fix import launch

from gradsan.compare.procedure import compare
from gradsan.launch.sides import Command
from gradsan.launch.supervisor import _BOOT as BOOT
from gradsan.render.comparison import comparison_lines
from gradsan.render.text import plain
from gradsan.settings import Settings


class Frozen:
    """A side as if its trace had been stored."""

    is_stored = True

    def __init__(self, side):
        self.source, self._trace = side.source, side.trace()

    def trace(self):
        return self._trace


def side(path, *args, steps=20, **settings):
    source = " ".join([Path(path).name, *args])
    return Command(source, [str(path), *args], Settings(trace_steps=steps, **settings), launch, str(Path(path).parent))


def side_on_ranks(path, *args, steps=20):
    """These are real processes."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = ["env", f"PYTHONPATH={BOOT}{os.pathsep}{ranks_path()}", sys.executable, *torchrun, str(path), *args]
    return Command("torchrun", command, Settings(trace_steps=steps), folder=str(Path(path).parent))


def compared(folder, text, a="", b="", *, steps=6, exact=False, stored=False):
    """The program has the words of its side in `given`."""
    path = write_program(folder, text)
    path.write_text(path.read_text().replace("import torch\n", "import sys, torch; given = sys.argv[1:]\n", 1))
    sides = [side(path, *words.split(), steps=steps) for words in (a, b)]
    return compare(list(map(Frozen, sides)) if stored else sides, is_exact=exact)


def text_of(result):
    return plain(comparison_lines(result))
