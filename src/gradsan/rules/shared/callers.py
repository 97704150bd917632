"""Keeps an edit out of a function whose other callers need it as it is."""

import ast
from collections.abc import Collection, Iterable, Sequence

from gradsan.history.events import Write
from gradsan.history.log import History
from gradsan.history.values import Stack, Value
from gradsan.source.callees import calls_named, operands_of
from gradsan.source.flow import split_at_common_function
from gradsan.source.results import is_result
from gradsan.source.syntax import Syntax, frames_of, short_text
from gradsan.torchfacts.operators import Role

# Python or PyTorch calls these, so the source does not show their callers.
_IMPLICIT = frozenset({"forward", "__call__", "__init__"})


def sites_of(value: Value, history: History) -> list[Syntax]:
    """The expressions that give this very tensor: the one that made it, then each call that returned it."""
    frames = frames_of(value.stack)
    if len(frames) < 2 or not is_result(frames[0]):
        return frames[:1]
    # A container such as `nn.Sequential` goes on computing with what a layer returned.
    users = {call.stack for call in history.calls() if value in call.inputs and call.step == value.step}
    busy = {syntax.place for stack in users for syntax in frames_of(stack)}
    sites = frames[:1]
    for outer in frames[1:]:
        if not is_result(sites[-1]) or outer.place in busy:
            break
        sites.append(outer)
    return sites


def other_callers(inside: Syntax, stack: Stack, backward: Stack, calls: Iterable[Value]) -> dict[Syntax, list[Value]]:
    """The other places that lead to `inside`, a frame of `stack`, each with the calls that were recorded from it.

    One that has not run is read from the source. Callers of the function that runs `backward` have the same fault.
    """
    frames = split_at_common_function(stack, backward)[0] if backward else frames_of(stack)
    chain = _from(inside, frames)
    if len(chain) < 2:
        return {}
    by_stack: dict[Stack, list[Value]] = {}
    entries = {entry for entry in stack if entry.line == inside.place.line} or set(stack[:1])
    for call in calls:
        if call.stack != stack and not entries.isdisjoint(call.stack):
            by_stack.setdefault(call.stack, []).append(call)
    found: dict[Syntax, list[Value]] = {}
    for other, recorded in by_stack.items():
        pairs = zip(chain, _from(inside, frames_of(other)), strict=False)
        parting = next((theirs for ours, theirs in pairs if ours.statement is not theirs.statement), None)
        if parting is not None:
            found.setdefault(parting, []).extend(recorded)
    name = getattr(inside.scope, "name", "")
    known = {syntax.statement for syntax in (chain[1], *found)}
    for written in calls_named(name, frames_of(stack)) if name and name not in _IMPLICIT else ():
        if written.statement not in known and written.scope is not inside.scope:
            found[written] = []
    return found


def _from(inside: Syntax, frames: list[Syntax]) -> list[Syntax]:
    return next((frames[index:] for index, syntax in enumerate(frames) if syntax.place == inside.place), [])


def own_site(value: Value, near: Stack, history: History, alike: Collection[Value] = ()) -> Syntax | None:
    """The innermost expression that gives this tensor, and none but those that are `alike`. None if all are shared."""
    calls, stacks = history.calls(), {other.stack for other in alike}
    for site in sites_of(value, history):
        callers = other_callers(site, value.stack, near, calls).values()
        is_shared = any(not recorded or recorded[0].stack not in stacks for recorded in callers)
        # A model's result has callers to come, even if it has had only one so far.
        if not is_shared and not (getattr(site.scope, "name", "") == "forward" and is_result(site)):
            return site
    return None


def own_use(uses: Sequence[Value], needed: Sequence[Value], names: Collection[str]) -> tuple[Syntax, str] | None:
    """The one call that hands a tensor to all of `uses` and to none of `needed`, and the name that it goes by there."""
    shared = {syntax.place for call in needed for syntax in frames_of(call.stack)}
    stacks = [frames_of(stack) for stack in dict.fromkeys(call.stack for call in uses)]
    for syntax in reversed(stacks[0] if stacks else []):
        if syntax.place not in shared and all(_from(syntax, frames) for frames in stacks):
            for name in map(short_text, operands_of(syntax.node)):
                if name is not None and name in names:
                    return syntax, name
    return None


def site_for_no_grad(write: Write, history: History) -> Syntax | None:
    """The statement that can run with grad off: the write's own, unless it also writes to activations elsewhere."""
    for syntax in frames_of(write.stack):
        statement = syntax.statement
        # A result that is used goes on into the graph.
        is_item = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Subscript)
        if statement is not None and not (is_item or isinstance(statement, ast.Expr | ast.AugAssign)):
            return None
        recorded = [
            call for calls in other_callers(syntax, write.stack, (), history.calls()).values() for call in calls
        ]
        if not any(call.op.role is Role.WRITE and call.tracked and call.leaf is None for call in recorded):
            return syntax.whole_statement()
    return None


def function_name(syntax: Syntax) -> str:
    return syntax.place.function if isinstance(syntax.scope, ast.FunctionDef) else "this code"
