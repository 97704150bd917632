"""Overwrites what each of PyTorch's sample operations may have saved, and checks that gradsan names the write.

`python tests/support/sweep.py` runs all of it and prints the counts.
"""

import inspect
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from gradsan.session.watcher import Watcher
from gradsan.settings import Settings

SAMPLES_EACH = 3


def differentiable_ops():
    return [op for op in op_db if op.supports_autograd and torch.float32 in op.supported_dtypes("cpu")]


def writing_ops():
    usable = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    return [op for op in usable if op.inplace_variant or op.supports_out]


def is_dense(thing):
    return isinstance(thing, torch.Tensor) and thing.layout == torch.strided


def samples(op, requires_grad):
    torch.manual_seed(0)
    return [
        sample
        for sample, _ in zip(
            op.sample_inputs_func(op, "cpu", torch.float32, requires_grad), range(SAMPLES_EACH), strict=False
        )
    ]


def overwrite(tensor):
    with torch.no_grad():
        tensor.copy_(tensor.clone())


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def as_victim(op, index, position):
    sample = samples(op, True)[index]
    outputs = [out for out in tree_leaves(op(sample.input, *sample.args, **sample.kwargs)) if is_dense(out)]
    losses = [out.sum().real for out in outputs if out.requires_grad]
    tensors = [t for t in (*tree_leaves((sample.input, sample.args, sample.kwargs)), *outputs) if is_dense(t)]
    if not losses or position >= len(tensors):
        raise IndexError
    overwrite(tensors[position])
    torch.autograd.backward(losses)


def as_writer(op, index, form):
    sample = samples(op, False)[index]
    targets = sample.input if form == "in place" else op(sample.input, *sample.args, **sample.kwargs)
    weight = torch.ones((), requires_grad=True)
    loss = sum((weight * target).sum().real for target in tree_leaves(targets))
    function, out = (op.inplace_variant, {}) if form == "in place" else (op.op, {"out": targets})
    function(sample.input, *sample.args, **sample.kwargs, **out)
    loss.backward()


class Collector(dict):
    def publish(self, key, finding, *, if_fatal=False):
        self[key] = finding

    def withdraw(self, key):
        self.pop(key, None)

    def cover(self, coverage):
        pass


def trial(program, args, guilty_line):
    """One of: named, quiet, unusable, missed, false alarm, changed."""

    def attempt():
        try:
            program(*args)
        except Exception as error:
            return type(error), str(error)
        return None

    alone = attempt()
    raises = alone is not None and "modified by an inplace operation" in alone[1]
    if alone is not None and not raises:
        return "unusable"
    collector = Collector()
    watcher = Watcher(Settings(), collector)
    watcher.start()
    watched = attempt()
    findings = list(collector.values())
    watcher.stop()
    if watched != alone:
        return "changed"
    if not raises:
        return "false alarm" if any(finding.severity != "note" for finding in findings) else "quiet"
    places = [(f.rule, f.cause.file, f.cause.line) for f in findings]
    return "named" if places == [("saved-tensor-modified", __file__, guilty_line)] else "missed"


def victim_outcomes(op):
    for index, sample in enumerate(samples(op, True)):
        for position in range(len(tree_leaves((sample.input, sample.args, sample.kwargs))) + 4):
            yield trial(as_victim, (op, index, position), line_of(overwrite, "copy_"))


def writer_outcomes(op):
    for index in range(len(samples(op, False))):
        for form in ["in place"] * bool(op.inplace_variant) + ["out="] * op.supports_out:
            yield trial(as_writer, (op, index, form), line_of(as_writer, "**out)"))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for title, ops, outcomes in (
        ("saving", differentiable_ops(), victim_outcomes),
        ("writing", writing_ops(), writer_outcomes),
    ):
        totals = Counter()
        for op in ops:
            counts = Counter(outcomes(op))
            totals += counts
            if set(counts) - {"named", "quiet", "unusable"}:
                print(title, op.name, op.variant_test_name, dict(counts), flush=True)
        print(f"{len(ops)} {title} operators:", dict(totals), flush=True)
