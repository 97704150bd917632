"""The comparison of ranks, on traces that real ranks wrote."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
from forked import marked_lines, run_ranks, write_program

from gradsan.findings.divergence import compare_ranks
from gradsan.findings.merge import merge_reports
from gradsan.findings.ranges import pack, rank_words, unpack
from gradsan.findings.storage import read_report, write_report
from gradsan.findings.traces import Sample, Trace, restored, shortened

LOOP = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    for step in range({steps}):
        optimizer.zero_grad()
        {backward}
        optimizer.step()
        {after}
    dist.destroy_process_group()
"""
BACKWARD = "model(torch.randn(8, 4)).square().mean().backward()"


def run(folder, steps=12, backward=BACKWARD, after="pass", **settings):
    path = write_program(folder, LOOP.format(steps=steps, backward=backward, after=after))
    return path, run_ranks(path, **settings)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    after = "if step == 4 and rank == 2: model.module.bias.data.add_(1e-3)  # guilty"
    return run(tmp_path_factory.mktemp("ranks"), after=after, count=3)


def one_for_each_rank(report):
    return [replace(report, findings=[], traces=[trace]) for trace in restored(report.traces)]


def test_it_tells_which_weights_ranks_step_and_line(faulty):
    path, outcome = faulty
    [finding] = outcome.findings
    assert finding.message.startswith("`model.module.bias` differs between ranks")
    assert ([finding.cause.line], finding.cause.inferred) == (marked_lines(path), False)
    assert finding.notes[0].startswith("rank 2 differs from rank 0 from step 4 ")


def test_separate_reports_give_the_same_finding(faulty):
    report = faulty[1].report
    parts = one_for_each_rank(report)
    assert merge_reports(parts[::-1]).findings == report.findings
    assert merge_reports([merge_reports(parts[1:]), parts[0]]).findings == report.findings


def test_the_ranks_of_two_runs_are_not_compared(faulty):
    first, _, third = one_for_each_rank(faulty[1].report)
    merged = merge_reports([first, third, first])
    assert merged.findings == []
    assert "compared only within each report" in merged.problems[0]
    assert merge_reports([first, replace(third, traces=[replace(third.traces[0], job="other")])]).findings == []


def test_a_rank_that_was_killed_early_is_compared_as_far_as_it_got(faulty):
    first, second, third = restored(faulty[1].report.traces)
    assert compare_ranks([first, replace(second, samples=second.samples[:3])], "cut short") == []
    assert compare_ranks([replace(first, samples=first.samples[:5]), third], "cut short") == []
    assert len(compare_ranks([first, replace(third, samples=third.samples[:8])], "cut short")) == 1


def test_a_stored_report_is_compared_without_torch(faulty, tmp_path):
    paths = [tmp_path / f"{rank}.json" for rank in range(3)]
    for path, part in zip(paths, one_for_each_rank(faulty[1].report), strict=True):
        write_report(part, path)
        assert read_report(path) == part
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('gradsan', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", program, "report", *paths], capture_output=True, text=True)
    assert "warning[rank-divergence]" in done.stdout, done.stderr


def test_healthy_replicas_are_stored_once(faulty):
    traces = faulty[1].report.traces
    assert (traces[1].weights, {sample.weights for sample in traces[1].samples}) == (None, {None})
    assert shortened(restored(traces)) == traces


@pytest.mark.slow
def test_local_steps_that_are_stopped_before_any_averaging_get_a_note(tmp_path):
    _, outcome = run(tmp_path, backward=f"with model.no_sync(): {BACKWARD}")
    traces = restored(outcome.report.traces)
    assert [finding.severity for finding in outcome.findings] == ["warning"]
    assert [finding.severity for finding in compare_ranks(traces, "cut short")] == ["note"]


@pytest.mark.slow
def test_a_step_that_one_rank_skips_in_a_light_step_is_inferred(tmp_path):
    _, outcome = run(tmp_path, steps=200, backward=f"{BACKWARD}\n        if (step, rank) == (70, 1): continue")
    [finding] = outcome.findings
    assert (finding.cause.source[0].strip(), finding.cause.inferred) == ("optimizer.step()", True)
    assert "from a step between 64 and 95" in finding.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("if (step, rank) == (3, 1): optimizer.zero_grad()", "drop their gradients"),
        ("nn.utils.clip_grad_norm_(model.parameters(), 0.1 + 0.1 * rank)", "in its own way"),
        ("model.module.bias.grad.add_(torch.randn(2))", "in its own way"),
    ],
)
def test_a_line_between_backward_and_the_step_is_named(tmp_path, line, reason):
    path, outcome = run(tmp_path, backward=f"{BACKWARD}\n        {line}  # guilty")
    [finding] = outcome.findings
    assert [finding.cause.line] == marked_lines(path)
    assert reason in finding.message


@pytest.mark.slow
def test_a_bypass_that_begins_in_light_steps_is_found(tmp_path):
    backward = BACKWARD.replace("model", "(model if step < 70 else model.module)")
    [finding] = run(tmp_path, steps=200, backward=backward)[1].findings
    assert "bypasses" in finding.message and finding.cause.inferred


@pytest.mark.slow
def test_checksums_add_no_wait_to_a_close_step_or_a_light_one(tmp_path):
    counting = """
    from device_reads import Meter, pretend_device
    pretend_device()
    meter, reads = Meter(), []"""
    loop = LOOP.format(steps=100, backward=BACKWARD, after="reads.append(sum(meter.take().values()))")
    outcome = run_ranks(write_program(tmp_path, f"{counting}{loop}    assert reads == [2] * 48 + [0] * 52, reads"))
    assert outcome.status == 0, outcome.stderr


def test_a_long_trace_stays_short_and_keeps_its_acts():
    ours, theirs = Trace("job", 0, 2), Trace("job", 1, 2)
    for passes in range(3000):
        ours.extend(Trace("job", 0, 2, samples=[Sample(passes, passes, acts=(7,) * (passes == 501))]))
    for first in range(0, 3000, 30):
        theirs.extend(Trace("job", 1, 2, samples=[Sample(at, at) for at in range(first, first + 30)]))
    assert len(ours.samples) <= 144
    assert any(sample.acts == (7,) and not sample.is_close for sample in ours.samples)
    assert all({1024, 2048} <= {sample.passes for sample in trace.samples} for trace in (ours, theirs))


def test_sets_of_ranks_are_short():
    for seed in range(200):
        numbers = random.Random(seed).sample(range(20), seed % 20)
        assert unpack(pack(numbers)) == set(numbers)
    assert pack(range(3, 1024, 8)) == "3-1019/8"
    assert rank_words(range(1024)) == "ranks 0-1023"
    assert rank_words(range(0, 1024, 8)) == "ranks 0, 8, ..., 1016"
    assert rank_words(at * at for at in range(2, 32)) == "ranks 4, 9, 16, 25, 36, 49 and 24 more"
