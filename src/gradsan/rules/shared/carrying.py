"""What the rules about old graphs share: the tensor that carries one, where it is kept, and how to let go."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from gradsan.history.tracing import ancestors, depth_first, unaliased
from gradsan.history.values import Leaf, Stack, Value
from gradsan.rules.base import Context
from gradsan.rules.shared.callers import sites_of
from gradsan.rules.shared.story import DETACH, Story
from gradsan.rules.shared.words import op_words, quoted, written_name
from gradsan.source.keepers import Keeper, find_keeper, find_store
from gradsan.source.results import with_accessors
from gradsan.source.syntax import Syntax, called_name, frames_of, innermost, short_text
from gradsan.torchfacts.operators import UNSEEN, Role

_SCALING = frozenset({"mul", "div", "add", "sub", "__getitem__", "index_select", "masked_fill", "where"})
_PASSES_ASKED = 8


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
    # The variables and attributes that hold it now, as `Names.holders` gives them.
    holders: Mapping[str, bool] = field(default_factory=dict)
    # The trained leaves whose only way to a loss goes through it.
    starved: Sequence[Leaf] = ()
    # The outermost expression that gives this very tensor.
    site: Syntax | None = None
    # How many results of its call are carried together, as an LSTM's two states are.
    count: int = 1

    @property
    def cause(self) -> Syntax:
        """The keeper; but for data that a helper wraps up and returns, the place where it is computed."""
        is_wrapped = self.is_data and not (self.is_recurrent or self.keeper.is_store or self.keeper.cache)
        return (
            self.site
            if is_wrapped and self.site and self.site.scope is not self.keeper.syntax.scope
            else self.keeper.syntax
        )

    @property
    def words(self) -> str:
        made = f"the result of {op_words(self.value.op.name)}" if self.value and self.value.op is not UNSEEN else None
        return quoted(self.keeper.name, made or "a tensor")

    def is_container(self, name: str | None) -> bool:
        """Whether this name holds it in a list, a dict or a nested tuple, which has no `detach`."""
        return f"{(name or '').rpartition('.')[2]}[]" in self.holders

    def tell(self, story: Story) -> None:
        step = self.value.step if self.value else None
        made = innermost(self.value.stack) if self.value else self.keeper.syntax
        if self.keeper.stored and made.scope is self.keeper.syntax.scope:
            story.then(made, f"`{self.keeper.stored}` is computed with a graph", step)
        elif self.cause is not self.keeper.syntax:
            story.then(self.cause, "this is computed with a graph", step)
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
    keeper = find_keeper(value.stack, holders, near if again else ())
    if keeper is None:
        return None
    if value.op.role is Role.WRITE and not keeper.is_store:
        syntax = innermost(value.stack).whole_statement()
        keeper = Keeper(syntax, written_name(innermost(value.stack)), is_store=True)
    is_data = any(map(_takes_batch, ancestors([value], across_cuts=False)))
    in_tuple = holders.get((keeper.name or "").rpartition(".")[2], False)
    if keeper.stored is not None and short_text(getattr(keeper.syntax.statement, "value", None)) != keeper.stored:
        # The statement itself may make the tuple, around the tensor.
        in_tuple = holders.get(keeper.stored, False) and keeper.stored != (keeper.name or "").rpartition(".")[2]
    twins = (call for call in ancestors([value]) if call.stack == value.stack and call.op is value.op)
    is_repeated = any(twin.first != value.first and twin.step == value.step for twin in twins)
    starved = _starved(value, context) if keeper.stored is None else []
    site = next(reversed(sites_of(value, context.history)), None)
    count = sum(s.stack == value.stack and s.first == value.first for s in set(user.inputs)) if user else 1
    return Carried(value, keeper, used, in_tuple, bool(again), is_data, is_repeated, holders, starved, site, count)


def _starved(value: Value, context: Context) -> list[Leaf]:
    """The trained leaves that would get no gradient if each result of the value's line were detached."""

    def sources(call: Value) -> list[Value]:
        is_stopped = call.is_cut or (call.stack == value.stack and call.op is value.op)
        return [] if is_stopped else [source for source in call.inputs if source.tracked]

    passes = [backward for backward in context.history.backwards if backward.accumulates][-_PASSES_ASKED:]
    roots = [root for backward in passes for root in backward.roots]
    fed = set(ancestors(roots, across_cuts=False))
    if not any(call.stack == value.stack and call.op is value.op for call in fed):
        return []
    spared = {call.leaf for call in depth_first(roots, sources)}
    behind = dict.fromkeys(call.leaf for call in ancestors([value], across_cuts=False))
    return [leaf for leaf in behind if leaf is not None and leaf not in spared and (leaf.optimizers or leaf.applied)]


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
    if (together := _together(carried)) is not None and keeper.stored is not None:
        story.help("keep the values without their graph", "detach", keeper.syntax, goal=DETACH)
        return
    if together is not None:
        keeper, tuple_ = replace(keeper, name=ast.unparse(together)), "1"
    message = "keep the value without its graph"
    statement = keeper.syntax.statement
    is_unpacked = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple)
    is_appended = isinstance(statement, ast.Expr) and called_name(statement.value) in {"append", "extend"}
    if is_appended and carried.used and carried.is_recurrent:
        name = quoted(keeper.name)
        story.rival(f"if each step should learn from its own entries alone, empty {name} after the update")
        message = "if old entries are only to be looked at, keep them without their graph"
    if carried.starved and (is_appended or not carried.is_recurrent):
        return
    is_rebound = keeper.stored is None and not is_appended and not _sets_item(statement)
    if carried.is_container(keeper.name) and is_rebound and carried.is_recurrent:
        story.help(f"detach each tensor in `{keeper.name}` once a step, after backward", goal=DETACH)
        return
    if carried.is_container(keeper.stored):
        story.help(f"{message}: detach each tensor in `{keeper.stored}`", goal=DETACH)
        return
    if carried.is_recurrent and keeper.name is not None and not keeper.is_store:
        callers = [syntax for syntax in frames_of(backward) if syntax.scope is keeper.syntax.scope]
        for syntax in callers:
            later = f"{message}, once backward is done"
            story.help(later, "detach-after", syntax, name=keeper.name, tuple=tuple_, goal=DETACH)
        if backward and not callers:
            # Its function has returned, so this variable is not what carries it, and other callers share the line.
            story.help("detach it once a step, where it is passed on to the next", goal=DETACH)
            return
    if carried.runs_many_times and not is_appended:
        # Detaching at this line would also cut the graph within each step.
        story.help(f"detach {quoted(keeper.name, 'it')} once a step, after backward", goal=DETACH)
        return
    if is_appended and keeper.stored is None and carried.site and carried.site.statement is statement:
        # What is stored beside it, such as a label, may be no tensor.
        story.help(message, "detach", with_accessors(carried.site), goal=DETACH)
    elif keeper.is_store and not (is_unpacked or carried.starved):
        story.help(message, "detach", keeper.syntax, name=keeper.stored, tuple=tuple_, goal=DETACH)
    elif not (carried.is_recurrent or is_unpacked):
        site = _tensor_in(carried)
        story.help(message, "detach", site, tuple=tuple_ if site is keeper.syntax else None, goal=DETACH)
    if keeper.name is not None and carried.is_recurrent and not keeper.stored and not is_appended:
        story.help(message, "detach-before", keeper.syntax, name=keeper.name, tuple=tuple_, goal=DETACH)
    elif is_unpacked:
        story.help(message, "detach-after", keeper.syntax, name=keeper.name, tuple=tuple_, goal=DETACH)


def _together(carried: Carried) -> ast.Tuple | None:
    """`(h, c)`, if the keeper's statement unpacks or packs results of one call that are all carried."""
    keeper = carried.keeper
    if carried.count < 2 or not isinstance(keeper.syntax.statement, ast.Assign):
        return None
    side = keeper.syntax.statement.value if keeper.stored else keeper.syntax.statement.targets[0]
    tuples = (node for node in ast.walk(side) if isinstance(node, ast.Tuple) and len(node.elts) == carried.count)
    named = (node for node in tuples if (keeper.stored or keeper.name or "") in map(ast.unparse, node.elts))
    # In `output, state = model(x, state)`, the second name holds them all.
    is_single = keeper.stored is not None or carried.holders.get((keeper.name or "").rpartition(".")[2]) is False
    return next(named, None) if is_single and not (carried.in_tuple or carried.is_container(keeper.name)) else None


def _sets_item(statement: ast.stmt | None) -> bool:
    targets = statement.targets if isinstance(statement, ast.Assign) else [getattr(statement, "target", None)]
    return isinstance(targets[0], ast.Subscript)


def _tensor_in(carried: Carried) -> Syntax:
    """The keeper's statement; but if that wraps the tensor, as `DataLoader(TensorDataset(x))` does, the tensor."""
    if carried.site is None or carried.site.node is None:
        return carried.keeper.syntax
    site = with_accessors(carried.site)
    return carried.keeper.syntax if getattr(carried.keeper.syntax.statement, "value", None) is site.node else site


def suggest_recomputing(story: Story, carried: Carried) -> None:
    uses = frames_of(carried.used)
    use = next((syntax for syntax in uses if syntax.scope is carried.keeper.syntax.scope), uses[0] if uses else None)
    leaves = [call.leaf for call in ancestors([carried.value] if carried.value else []) if call.leaf and call.tracked]
    is_input = leaves and not any(leaf.is_parameter or leaf.optimizers or leaf.applied for leaf in leaves)
    message = f"compute it again in each step{'' if is_input else ', from the current parameters'}"
    if carried.keeper.cache is not None:
        story.help(message, "remove-statement", carried.keeper.cache)
    elif use is None:
        story.help(message)
    else:
        story.help(message, "recompute", carried.keeper.syntax, use)
