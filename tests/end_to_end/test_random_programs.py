"""Under gradsan a program computes the same bits and raises the same errors."""

import contextlib

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gradsan

STATEMENTS = [
    "{new} = {a} * {b}",
    "{new} = {a} + {b}",
    "{new} = {a}.sin()",
    "{new} = {a}.exp()",
    "{new} = torch.relu({a})",
    "{new} = {a}.clone()",
    "{new} = {a}[:]",
    "{new} = {a}.t()",
    "{new} = {a}.view(4).view(2, 2)",
    "{new} = {a}[None].unbind()[0]",
    "{new} = {a}.detach()",
    "{new} = {a}.data",
    "{new} = {a}.float()",
    "{new} = {a}.detach().requires_grad_()",
    "with torch.no_grad(): {new} = {a}[:]",
    "with torch.inference_mode(): {new} = {a} + 1",
    "{a} += {b}",
    "{a}.mul_(0.7)",
    "{a}[0] = {b}[1]",
    "{a}[1].mul_({b}[0])",
    "torch.nn.functional.relu({a}, inplace=True)",
    "with torch.no_grad(): {a}.add_(0.3)",
    "{a}.detach_()",
    "({a} * 1.3).sum().backward()",
    "{a}.sum().backward(retain_graph=True)",
    "({new},) = torch.autograd.grad({a}.sum(), {b}, create_graph=True)",
]
names = st.sampled_from(["p", "q", "u", "v", "w"])
statements = st.builds(
    lambda form, **fields: form.format(**fields),
    st.sampled_from(STATEMENTS),
    new=st.sampled_from(["u", "v", "w"]),
    a=names,
    b=names,
)


def behaviour(program, context):
    torch.manual_seed(0)
    p, q = (torch.randn(2, 2, requires_grad=True) for _ in range(2))
    space = {"torch": torch, "p": p, "q": q, "u": p * q, "v": q.tanh(), "w": torch.randn(2, 2), "__name__": "__main__"}
    errors = []
    with context:
        for statement in [*program, "(u * v + w).sum().backward()"]:
            try:
                exec(statement, space)
            except RuntimeError as error:
                errors.append((statement, str(error)))
    tensors = [p.grad, q.grad, *(space[name] for name in "pquvw")]
    return (
        errors,
        [t if t is None else t.detach().clone().view(torch.int32).tolist() for t in tensors],
        torch.rand(1).item(),
    )


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(statements, min_size=3, max_size=14))
def test_same_gradients_and_exceptions(program):
    assert behaviour(program, gradsan.watch()) == behaviour(program, contextlib.nullcontext())
