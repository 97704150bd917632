"""What the rules about old graphs share: the tensor that carries one, where it is kept, and how to let go."""

import ast
from dataclasses import dataclass

from gradsan.history.tracing import ancestors, unaliased
from gradsan.history.values import Stack, Value
from gradsan.rules.base import Context
from gradsan.rules.shared.story import DETACH, Story
from gradsan.rules.shared.words import quoted, written_name
from gradsan.source.keepers import Keeper, find_keeper, find_store
from gradsan.source.syntax import called_name, frames_of, innermost
from gradsan.torchfacts.operators import Role

_SCALING = frozenset({"mul", "div", "add", "sub", "__getitem__", "index_select", "masked_fill", "where"})


@dataclass
class Carried:
    """A tensor that holds on to the graph of an earlier step."""

    value: Value | None
    keeper: Keeper
    # Where a later step uses it.
    used: Stack = ()
    in_tuple: bool = False
    # Its line runs again in each step.
    is_recurrent: bool = False
    # It was computed from a batch, not from parameters alone.
    is_data: bool = False
    runs_many_times: bool = False

    def tell(self, story: Story) -> None:
        step = self.value.step if self.value else None
        made = innermost(self.value.stack) if self.value else self.keeper.syntax
        if self.keeper.stored and made.scope is self.keeper.syntax.scope:
            story.then(made, f"`{self.keeper.stored}` is computed with a graph", step)
        name = quoted(self.keeper.name, "this")
        story.then(self.keeper.syntax, f"{name} keeps the value together with its graph", step)


def find_carried(
    sequence: int | None,
    value: Value | None,
    user: Value | None,
    near: Stack,
    context: Context,
    *,
    after_failure: bool = True,
) -> Carried | None:
    """Find what keeps an old graph. `value` is the tensor, if it was recorded, and `sequence` its node's number."""
    again = _made_again(value, context) if value is not None else []
    # A variable that carries state has moved on to the newest value by now.
    wanted = [twin for twin in (value, *again[-1:]) if twin is not None and twin() is not None]
    holders: dict[str, bool] = {}
    numbered: list[Value | int] = [] if sequence is None else [sequence, *(twin.first for twin in again[-1:])]
    for tensor in wanted or numbered:
        holders = holders or context.names.holders(tensor, after_failure=after_failure)
    used = user.stack if user else ()
    if value is None:
        keeper = find_store(near, holders)
        return Carried(None, keeper, used, any(holders.values()), is_data=True) if keeper else None
    keeper = find_keeper(value.stack, holders)
    if keeper is None:
        return None
    if value.op.role is Role.WRITE and not keeper.is_store:
        syntax = innermost(value.stack).whole_statement()
        keeper = Keeper(syntax, written_name(innermost(value.stack)), is_store=True)
    is_data = any(map(_takes_batch, ancestors([value], across_cuts=False)))
    in_tuple = holders.get((keeper.name or "").rpartition(".")[2], False)
    twins = (call for call in ancestors([value]) if call.stack == value.stack and call.op is value.op)
    is_repeated = any(twin.first != value.first and twin.step == value.step for twin in twins)
    return Carried(value, keeper, used, in_tuple, bool(again), is_data, is_repeated)


def _made_again(value: Value, context: Context) -> list[Value]:
    """What the line that made `value` made in its place after later backward passes."""
    inferred = context.history.inferred
    if inferred.get(value.first) is value:
        twins = (twin for twin in inferred.values() if twin.stack is value.stack and twin.step > value.step)
        return sorted((twin for twin in twins if twin.clock == value.clock), key=lambda twin: twin.first)
    since = next((backward.clock for backward in context.history.backwards if backward.clock > value.clock), None)
    calls: dict[int, list[Value]] = {}
    for call in context.history.calls():
        if call.stack == value.stack and call.op is value.op:
            calls.setdefault(call.first, []).append(call)
    own = calls.get(value.first, [])
    position = own.index(value) if value in own else -1
    later = [results for results in calls.values() if since is not None and results[0].clock > since]
    return [results[min(position, len(results) - 1)] for results in later]


def _takes_batch(call: Value) -> bool:
    """Whether a call feeds a constant to a layer, as opposed to using it as a mask, an index or a factor."""
    has_constant = any(not source.tracked for source in call.inputs)
    return has_constant and call.op.name not in _SCALING and any(unaliased(source).leaf for source in call.inputs)


def suggest_detaching(story: Story, carried: Carried, backward: Stack = ()) -> None:
    keeper, tuple_ = carried.keeper, "1" if carried.in_tuple else None
    message = "keep the value without its graph"
    statement = keeper.syntax.statement
    is_unpacked = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple)
    is_appended = isinstance(statement, ast.Expr) and called_name(statement.value) in {"append", "extend"}
    if is_appended and carried.used and carried.is_recurrent:
        name = quoted(keeper.name)
        story.rival(f"if each step should learn from its own entries alone, empty {name} after the update")
        message = "if old entries are only to be looked at, keep them without their graph"
    if carried.is_recurrent and keeper.name is not None and not keeper.is_store:
        for syntax in frames_of(backward):
            if syntax.scope is keeper.syntax.scope:
                later = f"{message}, once backward is done"
                story.help(later, "detach-after", syntax, name=keeper.name, tuple=tuple_, goal=DETACH)
    if carried.runs_many_times and not is_appended:
        # Detaching at this line would also cut the graph within each step.
        story.help(f"detach {quoted(keeper.name, 'it')} once a step, after backward", goal=DETACH)
        return
    if (keeper.is_store or not carried.is_recurrent) and not is_unpacked:
        story.help(message, "detach", keeper.syntax, name=keeper.stored, tuple=tuple_, goal=DETACH)
    if keeper.name is not None and carried.is_recurrent and not keeper.stored and not is_appended:
        story.help(message, "detach-before", keeper.syntax, name=keeper.name, tuple=tuple_, goal=DETACH)
    elif is_unpacked:
        story.help(message, "detach-after", keeper.syntax, name=keeper.name, tuple=tuple_, goal=DETACH)


def suggest_recomputing(story: Story, carried: Carried) -> None:
    uses = frames_of(carried.used)
    use = next((syntax for syntax in uses if syntax.scope is carried.keeper.syntax.scope), uses[0] if uses else None)
    message = "compute it again in each step, from the current parameters"
    if carried.keeper.cache is not None:
        story.help(message, "remove-statement", carried.keeper.cache)
    elif use is None:
        story.help(message)
    else:
        story.help(message, "recompute", carried.keeper.syntax, use)
