"""Thinning a run's samples, and merging those of ranks."""

import math
from itertools import pairwise

import pytest
from made_up_health import made_up

from gradsan.findings.health_log import HealthLog, Label, Sample, pack, stride_at
from gradsan.findings.health_merge import merge_health


@pytest.mark.parametrize("steps", [5_000, 100_000, 1_000_000, 50_000_000])
def test_a_run_of_any_length_keeps_64_to_128_samples_and_no_wide_gap(steps):
    health = made_up({"net.weight": {"gradient_norm": lambda step: step}}, steps)
    assert 64 <= len(health.steps) <= 128
    assert max(after - before for before, after in pairwise([*health.steps, steps])) <= steps / 32
    assert health.parameters[0].gradient_norm == pytest.approx(health.steps, rel=1e-3)


def test_very_many_parameters_get_fewer_samples():
    health = made_up({f"net.{at}.weight": {} for at in range(5000)}, 2_000)
    assert 16 <= len(health.steps) <= 32


def test_thinning_keeps_all_counts_and_both_optimizers():
    log = HealthLog()
    for step in range(1000):
        label = Label(step % 2, "ab"[step % 2], "", 1)
        log.add(Sample(step, label.name, [label], pack([(label.number, "trained", [1, 1, 1, 0, 0])])))
        log.add(Sample(step, counts={"clips": 3, "clipped": 1}))
    health = log.health()
    assert (sum(health.clips), sum(health.clipped), health.skipped) == (3000, 1000, [])
    assert [each.update for each in health.parameters] == [[1] * 125 + [None], [1] * 126]
    assert health.steps[-2:] == [992, 999]


def test_strides_are_powers_of_two_that_never_shrink():
    strides = [stride_at(step) for step in range(20_000)]
    assert strides == sorted(strides) and all(stride.bit_count() == 1 for stride in strides)


def test_a_layer_with_a_gradient_now_and_then_is_trained():
    health = made_up({"net.expert": {"state": lambda step: "trained" if step == 80 else "idle"}}, 100)
    assert (health.parameters[0].state, health.parameters[0].states[-1]) == ("trained", (96, "idle"))


def rank(number, steps=8, *, shard=0, name="net.weight", **measures):
    health = made_up({name: measures}, steps, loss=lambda step: number)
    health.ranks, health.parameters[0].shards, health.parameters[0].shard_count = [number], [shard], 2
    return health


def test_shards_add_up_in_any_grouping_and_replicas_count_once():
    first = {"gradient_norm": 3, "weight_norm": 6, "update": 0.5, "zeros": 0.5, "lost": 1}
    second = {"gradient_norm": 4, "weight_norm": 8, "update": 0, "zeros": 0, "lost": 0.25}
    ranks = [rank(0, **first), rank(1, shard=1, **second), rank(2, **first), rank(3, shard=1, **second)]
    whole = merge_health(ranks)
    [weight] = whole.parameters
    assert [getattr(weight, name)[0] for name in first] == [5, 10, 0.3, 0.25, 0.5]
    assert (weight.size, weight.shards, whole.losses["SGD"][0], whole.gradient_norm[0]) == (200, [0, 1], 1.5, 5)
    assert merge_health([merge_health(ranks[2:]), merge_health(ranks[:2])]) == whole
    assert merge_health([merge_health(ranks[1:3]), ranks[0], ranks[3]]) == whole
    assert whole.notes == []


def test_stages_of_a_pipeline_stand_side_by_side():
    whole = merge_health([rank(1, name="net.b"), rank(0, name="net.a")])
    assert [each.name for each in whole.parameters] == ["net.a", "net.b"]


def test_a_rank_that_ends_early_leaves_a_gap_and_no_fall():
    whole = merge_health([rank(0, 4), rank(1, 6, shard=1)])
    assert whole.parameters[0].gradient_norm == [pytest.approx(math.sqrt(2), rel=1e-3)] * 4 + [None] * 2


def test_of_separate_trainings_the_longest_is_kept():
    short, long = made_up({"a.weight": {}}, 3), made_up({"b.weight": {}}, 5)
    whole = merge_health([short, long, short])
    assert (whole.parameters, whole.notes) == (long.parameters, ["2 other trainings in this report, not shown"])
