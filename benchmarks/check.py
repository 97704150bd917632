"""CPU time of `gradsan.check` beside `torch.autograd.gradcheck`: `python benchmarks/check.py`."""

import time
from functools import partial

import torch
import torch.nn.functional as F
from torch.autograd import gradcheck

import gradsan

SIZES = (100, 1_000, 4_000, 100_000)
# Above this, gradcheck's Jacobians do not fit: each takes 80 GB at 100,000 elements.
MOST_FOR_JACOBIAN = 4_000
REPEATS = 3


def right(x):
    return F.layer_norm(F.gelu(x), x.shape[-1:])


def wrong(x):
    y = right(x)
    return 1.01 * y - 0.01 * y.detach()


def cell(run):
    seconds = []
    for _ in range(REPEATS):
        began = time.process_time()
        passed = bool(run())
        seconds.append(time.process_time() - began)
    return f"{min(seconds):.3f} s, {'passes' if passed else 'fails'}"


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Gradient | Elements | `gradsan.check` | `gradcheck` | `gradcheck`, `fast_mode` |")
    print("| --- | --- | --- | --- | --- |")
    for title, function in (("right", right), ("1% too large", wrong)):
        for size in SIZES:
            x = torch.randn(size // 100, 100)
            theirs = partial(gradcheck, function, x.double().requires_grad_(), raise_exception=False)
            fits = size <= MOST_FOR_JACOBIAN
            # When fast mode fails, it builds the whole Jacobian for its message.
            fast = cell(partial(theirs, fast_mode=True)) if fits or function is right else "not run"
            cells = cell(partial(gradsan.check, function, x)), cell(theirs) if fits else "not run", fast
            print(f"| {title} | {size:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
