"""Looks at what goes into a loss: its kind of values, its shapes, and how many targets its mean is over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from torch import Tensor

from gradsan.history.events import Update
from gradsan.history.tracing import ancestors, passes_in
from gradsan.history.update_evidence import Broadcast, ScoresUsed, UnevenMeans, WeightedMean, WrongScores
from gradsan.history.values import Backward, Mark, Stack, Value
from gradsan.probe import private
from gradsan.probe.graph.walk import Pass
from gradsan.probe.listener import Outlet
from gradsan.probe.read.readings import Readings
from gradsan.probe.read.scores import adds_up_to_one, counted_targets, misses_one_by
from gradsan.probe.read.summaries import total_of
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.tensors import PLAIN, Tensors
from gradsan.torchfacts.operators import CLAMPING, COMPARISONS, CONVERSIONS, CRITERIA, name_set

_PAIRING = COMPARISONS | name_set("add sub mul div __rsub__ mse_loss l1_loss smooth_l1_loss huber_loss")
_TAKING_LOGITS = name_set("cross_entropy log_softmax binary_cross_entropy_with_logits multilabel_soft_margin_loss")
_TAKING_LOGS = name_set("nll_loss kl_div")
_TAKING_SCORES = _TAKING_LOGITS | _TAKING_LOGS
_LAYERS = name_set("linear conv1d conv2d conv3d conv_transpose2d matmul addmm mm bmm relu tanh sigmoid")
# Probabilities stay probabilities through these.
_KEEPING = CONVERSIONS | CLAMPING | name_set("clone interpolate index_select repeat flip")
_RESHAPING = name_set("view reshape flatten")
# These give the same for probabilities as for the scores behind them.
_RANKING = name_set("argmax argmin argsort max topk sort")
# A result of the call at this line, which has been given to the wrong criterion.
_SUSPECT = Mark[Stack]()
# A softmax in a compiled region, whose values cannot be read: its dimension, counted from the end, and that one's size.
_ALONG = Mark[tuple[int, int]]()
_MOST_MEANS = 64
_UNEVEN = 1.25


@dataclass(eq=False)
class _Mean:
    criterion: Value
    # On their device: the number of targets, the mean, and the loss that backward was given.
    scalars: list[Any]
    backward: Backward | None = None


def _maker(value: Value) -> Value:
    while (value.op.aliases or value.op.name in _KEEPING) and value.inputs and value.inputs[0].tracked:
        value = value.inputs[0]
    return value


def _follows_from_calls(found: WrongScores, dim: int, are_logs: bool) -> bool:
    """Whether the scores are wrong whatever their values. `dim` counts from the end."""
    if are_logs:
        return found.maker.op.name in {"linear", "conv1d", "conv2d", "conv3d"}
    between = takewhile(lambda value: value is not found.maker, ancestors(found.criterion.inputs[:1]))
    keeps_axes = all(value.op.name in CONVERSIONS | _RESHAPING for value in between)
    return keeps_axes and _ALONG.on(found.maker) == (dim, found.classes)


def _sample_counts(shape: Sequence[int]) -> set[int]:
    """How many weights a loss of such scores could take: for each row, element, or place apart from its classes."""
    every = math.prod(shape)
    counts = {every, *shape[:1], math.prod(shape[:-1]), math.prod((*shape[:1], *shape[2:]))}
    return counts - {0, 1}


@dataclass(eq=False)
class Criteria(Sensor):
    watches = _PAIRING | _TAKING_SCORES | CRITERIA | {"softmax"}
    outlet: Outlet
    readings: Readings
    tensors: Tensors
    _suspects: set[Stack] = field(default_factory=set)
    _means: list[_Mean] = field(default_factory=list)
    # The shape of what each criterion of this step was given.
    _scored: dict[Value, Sequence[int]] = field(default_factory=dict)
    # Means are worth counting only where an update applies several passes.
    _accumulates: bool = False

    def called(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        is_scored = name in CRITERIA and value.tracked and len(self._scored) < _MOST_MEANS
        if is_scored and args and type(args[0]) in PLAIN and not args[0].is_nested:
            self._scored[value] = args[0].shape
        if name in _PAIRING:
            if len(args) > 1 and type(args[0]) in PLAIN and type(args[1]) in PLAIN:
                self._check_shapes(value, args[0], args[1])
        elif name == "softmax":
            if (
                args[0].is_meta
                and type(dim := args[1] if len(args) > 1 else kwargs.get("dim")) is int
                and args[0].dim()
            ):
                _ALONG.put(value, (dim - args[0].dim() if dim >= 0 else dim, args[0].shape[dim]))
            if value.stack[:1] in self._suspects:
                _SUSPECT.put(value, value.stack)
        elif name in _TAKING_SCORES and value.tracked and args and type(args[0]) in PLAIN and value.inputs:
            self._check_scores(name, value, args, kwargs)
            if (
                self._accumulates
                and not args[1].is_meta
                and name in {"cross_entropy", "nll_loss"}
                and kwargs.get("reduction") == "mean"
            ):
                self._count(value, args[1], kwargs.get("ignore_index", -100))

    def _check_shapes(self, value: Value, first: Any, second: Any) -> None:
        if first.is_nested or second.is_nested or (shapes := (first.shape, second.shape))[0] == shapes[1]:
            return
        if value.op.name == "mul" and not all(shapes) and len(value.inputs) > 1:
            at = 1 if shapes[0] else 0
            mean, weights, count = value.inputs[at], value.inputs[1 - at], (first, second)[1 - at].numel()
            if not weights.tracked and count in _sample_counts(self._scored.get(mean, ())):
                self.outlet.emit(WeightedMean(value, mean, count))
        elif first.numel() == second.numel() > 1 and len(value.inputs) > 1:
            sizes = zip(*((1,) * (max(map(len, shapes)) - len(shape)) + tuple(shape) for shape in shapes), strict=True)
            result = tuple(map(max, sizes))
            if math.prod(result) > first.numel():
                operands = value.inputs[0], value.inputs[1]
                self.outlet.emit(Broadcast(value, operands, (tuple(shapes[0]), tuple(shapes[1])), result))

    def _check_scores(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        scores, maker = args[0], _maker(value.inputs[0])
        made_by = maker.op.name
        if made_by not in _LAYERS and made_by not in {"softmax", "log_softmax"}:
            return
        dim = args[1] if name == "log_softmax" and len(args) > 1 else kwargs.get("dim")
        dim = dim if isinstance(dim, int) else -1 if name == "kl_div" else min(1, scores.dim() - 1)
        kind: Literal["probabilities", "scores", "other dimension"] | None = None
        # Whether to check that the rows' exponentials do not add up to 1, or that the rows do. None needs no check.
        are_logs: bool | None = None
        if name not in {"cross_entropy", "log_softmax", *_TAKING_LOGS}:
            kind = "probabilities" if made_by == "sigmoid" else None
        elif made_by == "softmax":
            kind, are_logs = "probabilities", None if name in _TAKING_LOGS else False
        elif name in _TAKING_LOGS and made_by == "log_softmax":
            # A symmetric contrastive loss reads the diagonal of a square, normalised either way.
            is_plain = name == "nll_loss" and maker is value.inputs[0] and len(set(scores.shape)) > 1
            kind, are_logs = "other dimension" if is_plain else None, True
        elif name in _TAKING_LOGS:
            kind, are_logs = "scores", True
        if kind is None:
            return
        found = WrongScores(value, maker, kind, scores.shape[dim] if scores.dim() else 1)
        if are_logs is None:
            self._suspect(found, maker)
        elif scores.is_meta:
            if _follows_from_calls(found, dim - scores.dim() if dim >= 0 else dim, are_logs):
                self._suspect(found, maker)
        else:
            self.readings.ask([misses_one_by(scores, dim, are_logs=are_logs)], self._judge_sums, found, maker, are_logs)

    def _judge_sums(self, found: WrongScores, maker: Value, are_logs: bool, misses: list[Any]) -> None:
        if adds_up_to_one(misses[0]) is (not are_logs):
            self._suspect(found, maker)

    def _suspect(self, found: WrongScores, maker: Value) -> None:
        self._suspects.add(maker.stack[:1])
        self.outlet.emit(found)

    def computed(self, value: Value) -> None:
        name = value.op.name
        for maker in filter(None, map(_SUSPECT.on, value.inputs)) if self._suspects else ():
            if value.op.aliases or name in _KEEPING or name == "cat":
                _SUSPECT.put(value, maker)
            elif name not in _RANKING and name not in _TAKING_SCORES:
                self.outlet.emit(ScoresUsed(maker, value.stack))

    def _count(self, value: Value, targets: Any, ignored: int) -> None:
        if type(targets) is Tensor and not targets.is_floating_point() and len(self._means) < _MOST_MEANS:
            with private.unobserved():
                if (mean := total_of(value())) is not None:
                    self._means.append(_Mean(value, [counted_targets(targets, ignored), mean]))

    def close_pass_starting(self, run: Pass) -> None:
        new = [mean for mean in self._means if mean.backward is None]
        with private.unobserved():
            loss = total_of(run.roots[0]) if len(new) == 1 and type(run.roots[0]) is Tensor else None
        if loss is None:
            self._means = [mean for mean in self._means if mean.backward is not None]
        else:
            new[0].backward = run.backward
            new[0].scalars.append(loss)

    def applying(self, optimizer: Any, update: Update) -> None:
        passes = passes_in(update.optimizer.leaves[-4:])
        self._accumulates = len({each.stack for each in passes}) < len(passes)
        means, self._means = [mean for mean in self._means if mean.backward in passes], []
        if len(means) < 2 or len({mean.criterion.stack for mean in means}) > 1:
            return
        scalars = [scalar for mean in means for scalar in mean.scalars]
        self.readings.ask(scalars, self._judge_means, means[0].criterion, update)

    def _judge_means(self, criterion: Value, update: Update, numbers: list[Any]) -> None:
        counts = numbers[::3]
        weights = [loss / mean if mean else math.nan for mean, loss in zip(numbers[1::3], numbers[2::3], strict=True)]
        if max(counts) >= _UNEVEN * min(counts) and all(math.isclose(w, weights[0], rel_tol=0.02) for w in weights):
            self.outlet.emit(UnevenMeans(criterion, counts, update))

    def step_ended(self) -> None:
        self._scored = {}

    def window_ended(self) -> None:
        self._means = []
