"""What gradsan costs, against plain PyTorch and anomaly mode.

Each variant of a workload runs in a process of its own, with one thread. The processes take turns, so that a change
in the machine's speed hits all alike, and each adds up the CPU time of its steps.
"""

import argparse
import compileall
import math
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial, wraps
from pathlib import Path

import torch
import workloads

import gradsan
from gradsan.api import Watch
from gradsan.compare.lanes import lanes_in
from gradsan.compare.storage import write_trace
from gradsan.compare.trace import STEPS, Trace
from gradsan.launch.trace_writer import TraceWriter
from gradsan.probe.sensors.health import HealthSamples
from gradsan.session.watcher import active_monitor
from gradsan.settings import Settings

# The steps of each workload, and the targets for the default mode and for --every-step.
WORKLOADS = {
    "rnn": (1500, 1.15, 2.2),
    "mlp": (8000, 1.12, 1.8),
    "cnn": (400, 1.05, 1.2),
    "transformer": (400, 1.05, 1.3),
    "compiled": (400, 1.03, 1.3),
    "ddp": (400, 1.03, 1.3),
    "distilgpt2": (60, 1.05, 1.3),
    "many_tensors": (60, 1.5, math.inf),
}
VARIANTS = ("plain", "anomaly", "default", "every-step")
UPDATE_RULES = (
    *("amp-misuse", "clip-misuse", "optimizer-setup", "frozen-changes", "lost-update"),
    *("wrong-mode", "loss-misuse", "nonfinite-value", "wrong-sharing"),
)
SETTINGS = {
    "default": Settings(),
    "every-step": Settings(every_step=True),
    "fewer-rules": Settings(ignore=UPDATE_RULES),
    "timed-health": Settings(health=True),
    # As `gradsan compare` and `gradsan run --trace` set them.
    "compare": Settings(select=("unexplained",), every_step=True, trace_steps=STEPS),
    "run --trace": Settings(trace_steps=STEPS),
}
TURNS = 200
ATTACH = """
import time, torch
began = time.perf_counter()
import gradsan, gradsan.launch.attach
with gradsan.watch():
    pass
print(time.perf_counter() - began)
"""


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def time_health():
    """Returns a list that gets the CPU time of each call of the health's sensor."""
    times = []

    def timed(method):
        @wraps(method)
        def call(*args):
            began = time.process_time()
            method(*args)
            times.append(time.process_time() - began)

        return call

    for name in ("pass_ended", "clipped_at", "stepping", "stepped", "_report"):
        setattr(HealthSamples, name, timed(getattr(HealthSamples, name)))
    return times


def worker(workload, steps, variant, device, pipe, rank, store):
    """A second rank has no pipe: the first one's collectives make it take its turns."""
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if workload is workloads.ddp:
        torch.distributed.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=2)
    if device != "cpu":
        torch.set_default_device(device)
    torch.autograd.set_detect_anomaly(variant == "anomaly")
    health_times = time_health() if variant == "timed-health" else []
    watch = Watch(SETTINGS[variant]) if variant in SETTINGS else None
    turn, done, spent, began, sizes, totals = max(steps // TURNS, 1), -1, 0.0, 0.0, {}, {}

    def tick():
        nonlocal done, spent, began
        done += 1
        if pipe and (done % turn == 0 or done == steps):
            if device != "cpu":
                torch.accelerator.synchronize()
            spent += time.process_time() - began if done else 0
            sizes[done], totals[done] = resident_megabytes(), spent
            pipe.send(None)
            pipe.recv()
            began = time.process_time()

    if watch:
        watch.__enter__()
    if watch and SETTINGS[variant].trace_steps:
        store.mkdir()
        TraceWriter(str(store), active_monitor().probe)
    workload(steps, tick)
    if rank:
        return
    if watch and SETTINGS[variant].trace_steps:
        write_trace(Trace(command=[], lanes=lanes_in(store, STEPS)), store / "trace")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    pipe.send(
        {
            "seconds": spent,
            "totals": totals,
            "peak": peak,
            "health": sum(health_times),
            "sizes": sizes,
            "trace": (store / "trace").stat().st_size if store.is_dir() else 0,
            "findings": len(watch.findings) if watch else 0,
        }
    )


def race(workload, steps, variants, device="cpu"):
    context, pipes, results = multiprocessing.get_context("spawn"), {}, {}
    stores = tempfile.TemporaryDirectory()
    for variant in variants:
        pipes[variant], theirs = context.Pipe()
        for rank in range(2 if workload is workloads.ddp else 1):
            args = workload, steps, variant, device, None if rank else theirs, rank, Path(stores.name, variant)
            context.Process(target=worker, args=args, daemon=True).start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    while len(results) < len(variants):
        for variant, pipe in pipes.items():
            pipe.send(None)
            if (result := pipe.recv()) is not None:
                results[variant] = result
    stores.cleanup()
    return results


def time_workload(name, options):
    steps, *targets = WORKLOADS[name]
    steps = options.steps or steps
    variants = [variant for variant in VARIANTS if variant != "anomaly" or not options.no_anomaly]
    results = race(getattr(workloads, name), steps, variants, options.device)
    plain = results["plain"]
    ratios = {variant: result["seconds"] / plain["seconds"] for variant, result in results.items()}
    shown = ", ".join(f"{variant} {ratio:.2f}" for variant, ratio in ratios.items() if variant != "plain")
    peaks = ", ".join(f"{variant} {results[variant]['peak'] / plain['peak'] - 1:+.1%}" for variant in VARIANTS[2:])
    print(f"{name}: plain {1e3 * plain['seconds'] / steps:.2f} ms a step; {shown}; peak memory {peaks}", flush=True)
    return all(
        ratios[v] <= target and not results[v]["findings"] for v, target in zip(VARIANTS[2:], targets, strict=True)
    )


def update_rules(options):
    """What the rules about updates add, as a share of the plain time."""
    is_within = True
    for name, target in (("mlp", 0.04), ("cnn", 0.01), ("transformer", 0.01)):
        steps, variants = options.steps or WORKLOADS[name][0], ("plain", "fewer-rules", "default")
        plain, fewer, every = map(race(getattr(workloads, name), steps, variants, options.device).get, variants)
        added = (every["seconds"] - fewer["seconds"]) / plain["seconds"]
        print(f"{name}: the update rules add {added:.1%}, to {every['seconds'] / plain['seconds']:.3f}", flush=True)
        is_within &= added <= target
    return is_within


def health(options):
    """What sampling the health adds, as a share of the plain time. The race alone varies by more than the target."""
    is_within = True
    for name in ("transformer", "mlp", "many_tensors"):
        steps, variants = options.steps or WORKLOADS[name][0], ("plain", "default", "timed-health")
        plain, without, timed = map(race(getattr(workloads, name), steps, variants, options.device).get, variants)
        added, inside = (each / plain["seconds"] for each in (timed["seconds"] - without["seconds"], timed["health"]))
        print(f"{name}: health adds {added:.1%} in the race, and {inside:.2%} is spent in its sensor", flush=True)
        is_within &= name != "transformer" or inside <= 0.01
    return is_within


def trace(options):
    """The steps that are traced, and one more, at whose start the last of them is written."""
    is_within = True
    for name in ("transformer", "cnn", "mlp"):
        variants = "plain", "compare", "run --trace"
        races = [race(getattr(workloads, name), STEPS + 1, variants, options.device) for _ in range(5)]
        ratios = {v: statistics.median(r[v]["seconds"] / r["plain"]["seconds"] for r in races) for v in variants[1:]}
        shown, size = ", ".join(f"{v} {ratio:.2f}" for v, ratio in ratios.items()), races[0]["compare"]["trace"]
        plain = statistics.median(1e3 * each["plain"]["seconds"] / (STEPS + 1) for each in races)
        print(f"{name}: plain {plain:.1f} ms a step; {shown}; {size / 1e6:.2f} MB for {STEPS} steps", flush=True)
        is_within &= name != "transformer" or (max(ratios.values()) <= 1.3 and size < 1e6)
    return is_within


def memory(options):
    results = race(workloads.mlp, 20_000, VARIANTS[2:], options.device)
    growth = {variant: result["sizes"][20_000] - result["sizes"][2000] for variant, result in results.items()}
    print("growth from step 2,000 to 20,000:", ", ".join(f"{variant} {mb:.1f} MB" for variant, mb in growth.items()))
    return max(growth.values()) <= 10


def scaling(options):
    is_flat = True
    # The first steps get extra checks, and are left out. For findings, they are where the work is.
    for what, workload, keyword, size, skipped in (
        ("graph", workloads.rnn, "length", 100, 30),
        ("parameters", workloads.many_parameters, "count", 50, 30),
        ("findings", workloads.many_findings, "count", 15, 0),
    ):
        costs = []
        # Equal work at both sizes, so that the garbage collector's rare full runs count in both.
        for units, steps in ((size, 300 if skipped else 30), (10 * size, 30)):
            variants = "plain", "every-step"
            results = race(partial(workload, **{keyword: units}), skipped + steps, variants, options.device)
            plain, watched = (results[name]["seconds"] - results[name]["totals"][skipped] for name in variants)
            costs.append(1e6 * (watched - plain) / (steps * units))
        print(f"ten times the {what}: {costs[0]:.0f} and {costs[1]:.0f} us added for each unit and step", flush=True)
        is_flat &= costs[1] < 1.5 * costs[0]
    return is_flat


def start_up(options):
    """Times the launcher and the attaching apart, since `import torch` varies by more than both together."""

    def seconds(*command):
        began = time.perf_counter()
        done = subprocess.run([sys.executable, *command, "-c", "pass"], capture_output=True, text=True)
        # gradsan exits with 2 when the program never imports torch.
        if done.returncode != (2 if command else 0):
            sys.exit(f"start-up: unexpected exit status {done.returncode}\n{done.stderr}")
        return time.perf_counter() - began

    # As pip does on installation. An editable install may lack bytecode.
    compileall.compile_dir(Path(gradsan.__file__).parent, quiet=1)
    launching = statistics.median(seconds("-m", "gradsan", "run", "--", sys.executable) - seconds() for _ in range(15))
    attaching = statistics.median(float(subprocess.check_output([sys.executable, "-c", ATTACH])) for _ in range(15))
    print(
        f"start-up: {launching + attaching:.2f} s on the clock ({launching:.2f} to launch, {attaching:.2f} to attach)"
    )
    return launching + attaching < 0.3


def main():
    parts = {name: partial(time_workload, name) for name in WORKLOADS}
    parts |= {
        "update-rules": update_rules,
        "health": health,
        "trace": trace,
        "memory": memory,
        "scaling": scaling,
        "start-up": start_up,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--steps", type=int, help="run each workload for this many steps")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-anomaly", action="store_true", help="leave out anomaly mode, which takes longest")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part: {', '.join(sorted(unknown))}")
    # glibc hands freed activations back to the system or not by the luck of the heap's layout, which alone moves a
    # variant by 10%.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 30), MALLOC_MMAP_THRESHOLD_=str(1 << 25))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print(f"torch {torch.__version__} on {options.device}")
    missed = [name for name in options.parts or parts if not parts[name](options)]
    print(f"over target: {', '.join(missed)}" if missed else "all within their targets")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
