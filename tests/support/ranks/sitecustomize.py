"""Loaded by the tests' distributed programs, watched or not, so that they end the same way every time.

A gloo thread needs the GIL to free a finished collective. On a busy machine the program can get ahead of it. Then
plain PyTorch hangs if DistributedDataParallel frees the group, or aborts if Python is shutting down. PyTorch has no
call that waits for those threads, so the program pauses at both points, which hands them the GIL.
"""

import atexit
import functools
import sys
import time
from importlib.machinery import PathFinder

PAUSE_SECONDS = 0.5


def pause_before_the_group_ends(c10d):
    init, destroy = c10d.init_process_group, c10d.destroy_process_group

    @functools.wraps(init)
    def init_process_group(*args, **kwargs):
        atexit.register(time.sleep, PAUSE_SECONDS)
        return init(*args, **kwargs)

    @functools.wraps(destroy)
    def destroy_process_group(*args, **kwargs):
        time.sleep(PAUSE_SECONDS)
        return destroy(*args, **kwargs)

    c10d.init_process_group, c10d.destroy_process_group = init_process_group, destroy_process_group


class Finder:
    """Leaves `import torch` to the program, since gradsan attaches there."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch.distributed.distributed_c10d":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            pause_before_the_group_ends(module)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder())
