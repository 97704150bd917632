"""`gradsan.check` and `torch.autograd.gradcheck` agree on PyTorch's operator samples, as they are and spoiled."""

import random
from itertools import islice

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import gradsan

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

OPERATORS = 150
SAMPLES_EACH = 2
# gradcheck calls the function twice for each element.
MOST_ELEMENTS = 130
# Where gradcheck is the one that errs: by operator, and whether it is spoiled. The sample differs between versions.
GRADCHECK_ERRS = {
    # Its step is lost when the result is rounded to a narrower type.
    ("float", False),
    ("cfloat", False),
    ("half", False),
    # The gradient is below its absolute tolerance.
    ("nn.functional.soft_margin_loss", True),
    ("prod", True),
}


def as_function(op, sample):
    leaves, layout = tree_flatten((sample.input, sample.args, sample.kwargs))
    slots = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]

    def function(*tensors):
        given = dict(zip(slots, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], layout)
        result = op.gradcheck_wrapper(op.op, first, *args, **kwargs)
        outputs = tree_leaves(sample.output_process_fn_grad(result))
        return tuple(y for y in outputs if isinstance(y, torch.Tensor) and y.requires_grad)

    return function, [leaves[at] for at in slots]


def spoiled(function):
    """The same values, with gradients 2% too large."""
    return lambda *tensors: tuple(1.02 * y - 0.02 * y.detach() for y in function(*tensors))


def cases():
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [op for op in op_db if op.supports_autograd and torch.float64 in op.supported_dtypes("cpu")]
    for op in random.Random(0).sample(ops, OPERATORS):
        for dtype in (torch.float64, torch.complex128):
            if dtype not in op.supported_backward_dtypes("cpu"):
                continue
            torch.manual_seed(0)
            for sample in list(islice(op.sample_inputs_func(op, "cpu", dtype, True), SAMPLES_EACH)):
                function, inputs = as_function(op, sample)
                is_dense = all(x.layout == torch.strided for x in inputs)
                if is_dense and 0 < sum(x.numel() for x in inputs) <= MOST_ELEMENTS:
                    yield op.name, function, inputs


def test_agrees_with_gradcheck():
    verdicts, disagreements, differing = [], [], 0
    for name, right, inputs in cases():
        for function in (right, spoiled(right)):
            try:
                expected = torch.autograd.gradcheck(function, inputs, raise_exception=False, check_undefined_grad=False)
            except (RuntimeError, ValueError):
                continue
            if not function(*inputs):
                continue
            result = gradsan.check(function, *inputs)
            verdicts.append(expected)
            if result.ok != expected:
                differing += 1
                if (name, function is not right) in GRADCHECK_ERRS and result.ok == (function is right):
                    continue
                disagreements.append(f"{name}, spoiled: {function is not right}, {result}")
    print(f"gradcheck passes {verdicts.count(True)} and fails {verdicts.count(False)}; check differs on {differing}")
    assert not disagreements, "\n".join(disagreements)
    assert min(verdicts.count(True), verdicts.count(False)) > 200
