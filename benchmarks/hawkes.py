"""CPU time of the Hawkes log-likelihood on a million events, forward and backward. Exits with 1 if over budget."""

import statistics
import sys
import time

import torch

from gradsan.recipes.hawkes import hawkes_log_likelihood

EVENTS = 1_000_000
BUDGET = 2.0
RUNS = 5


def measure(times, beta):
    parameters = torch.tensor([0.5, 0.6 * beta, beta], dtype=torch.float64, requires_grad=True)
    start = time.process_time()
    hawkes_log_likelihood(times, *parameters).backward()
    return time.process_time() - start


def main():
    torch.manual_seed(0)
    times = torch.empty(EVENTS, dtype=torch.float64).exponential_().cumsum(0)
    print(f"{EVENTS:,} events, torch {torch.__version__}, threads: {torch.get_num_threads()}, median of {RUNS}")
    slowest = 0.0
    for label, beta, by_times in [
        ("beta = 2", 2.0, False),
        ("beta = 1e-9", 1e-9, False),
        ("beta = 1e3", 1e3, False),
        ("beta = 2, with the gradient for times", 2.0, True),
    ]:
        seconds = statistics.median(measure(times.clone().requires_grad_(by_times), beta) for _ in range(RUNS))
        print(f"{label:40}{seconds:.2f} s of CPU")
        slowest = max(slowest, seconds)
    print(f"{'within' if slowest < BUDGET else 'over'} the budget of {BUDGET:g} s")
    return int(slowest >= BUDGET)


if __name__ == "__main__":
    sys.exit(main())
