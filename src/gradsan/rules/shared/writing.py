"""What the rules about in-place writes share: where a write is, through which alias, and how to avoid it."""

import ast
import os
from dataclasses import dataclass

from gradsan.history.events import Write
from gradsan.history.failures import Failure
from gradsan.history.values import RETURNED_BY, Value
from gradsan.rules.base import Context
from gradsan.rules.shared.story import KEEP_VALUES, Story
from gradsan.rules.shared.words import library_words, op_words, quoted, value_name, written_name
from gradsan.source.second_names import SecondName, find_second_name, is_read_on
from gradsan.source.syntax import Syntax, innermost
from gradsan.torchfacts.operators import UNSEEN, Role

_PART = "keep the write from a second name"


@dataclass
class Writing:
    """A write, located in the source."""

    write: Write
    syntax: Syntax
    # Where the writing module was built, or else `syntax`.
    cause: Syntax
    name: str | None

    @classmethod
    def of(cls, write: Write, context: Context) -> "Writing":
        syntax = innermost(write.stack)
        if isinstance(syntax.statement, ast.AugAssign) and isinstance(syntax.node, ast.Subscript):
            syntax = syntax.whole_statement()
        is_own = write.caller is None or write.caller.is_user
        name = written_name(syntax) if is_own else None
        if name is None and write.aliases:
            name = value_name(write.aliases[0], context)
        return cls(write, syntax, innermost(write.module_built) if write.module_built else syntax, name)

    def alias_events(self) -> list[tuple[Syntax, str, Value]]:
        """How the written tensor came to share its memory, oldest first."""
        events = []
        for value in self.write.aliases[::-1]:
            if value is not self.write.aliases[-1] and value.op is not UNSEEN:
                syntax = innermost(value.stack)
                name = quoted(syntax.assigned_name(), "the result")
                shares = f"{name} shares its memory: {op_words(value.op.name)} makes no copy"
                events.append((syntax, shares, value))
            if returned_by := RETURNED_BY.on(value):
                op, stack = returned_by
                syntax = innermost(stack)
                if self.name and syntax.assigned_name() == self.name:
                    label = f"{op_words(op.name)} makes no copy here: `{self.name}` is the same tensor"
                    events.append((syntax, label, value))
        by_statement = {syntax.statement or syntax: (syntax, label, value) for syntax, label, value in events}
        return [event for statement, event in by_statement.items() if statement is not self.syntax.statement][-2:]

    def tell_option(self, story: Story) -> None:
        if self.write.module_built:
            is_embedding = self.write.op.startswith("embedding")
            option = "`max_norm` rescales its weight" if is_embedding else "it is built to work"
            story.then(self.cause, f"{option} in place")

    def tell(self, story: Story, label: str, context: Context) -> None:
        for syntax, text, value in self.alias_events():
            story.then(syntax, text, value.step)
        story.then(self.syntax, label, self.write.step)
        story.finding.module = context.names.of_module(self.write.module)
        if not self.write.module_built and (inside := library_words(self.write)):
            story.note(inside)

    def suggest_new_tensor(self, story: Story, cost: str = "") -> None:
        """Each of these edits keeps the write from the tensor's other names."""
        is_own = self.write.caller is None or self.write.caller.is_user
        edits = []
        if is_own or self.write.module_built:
            edits.append(("write to a new tensor", "out-of-place", self.cause))
        if is_own:
            edits.append(("write to a copy", "clone-before-write", self.syntax))
        written = written_name(self.syntax)
        second = self._second_name(written, is_own) if written else None
        if second is None or written is None or is_read_on(self.syntax, written):
            edits += [("make a copy instead of an alias", "clone-result", at) for at, _, _ in self.alias_events()[-1:]]
        if second is not None:
            self._suggest_both(story, second, edits, cost)
            return
        for advice, edit, syntax in edits:
            story.help(f"{advice}{cost}", edit, syntax, goal=KEEP_VALUES)

    def _suggest_both(self, story: Story, second: SecondName, edits: list[tuple[str, str, Syntax]], cost: str) -> None:
        """The edits change what a second name holds, so they are rivals of those that keep the write."""
        name, place = second.name, second.syntax.place
        where = "line " if place.file == self.syntax.place.file else f"{os.path.basename(place.file)}:"
        use = f"{where}{place.line} reads it after the write"
        use = use if second.is_read else f"outlasts the call ({where}{place.line})"
        story.note(f"`{name}` holds the same memory, and {use}")
        for advice, edit, syntax in edits:
            story.help(f"if `{name}` should keep its old values, {advice}{cost}", edit, syntax, goal=_PART, other=name)
            story.finding.remedies[-1].is_rival = True
        if story.finding.rule == "view-modified":
            # PyTorch refuses the write itself, so that no copy elsewhere can keep it.
            story.rival(
                f"if `{name}` should see the write, compute the new values out of place, and build it from them"
            )
            story.finding.remedies[-1].goal = KEEP_VALUES

    def _second_name(self, written: str, is_own: bool) -> SecondName | None:
        base = self.write.aliases[-1] if self.write.aliases else None
        made = base.stack if base is not None and base.op is not UNSEEN and base.op.role is not Role.WRITE else ()
        is_leaf = self.write.leaf is not None
        return find_second_name(self.write.stack, written, made, is_call=not is_own, is_leaf=is_leaf)


def refused_write(failure: Failure, context: Context) -> Write | None:
    """The write that PyTorch raised at. For one that no hook saw, only its place is known."""
    if failure.write is not None:
        return failure.write
    if failure.function is not None:
        storages = {operand.storage for operand in failure.operands}
        inside = (w for w in context.history.writes if w.clock > failure.began and w.op != "mark_dirty")
        return next((write for write in inside if write.storage in storages), None)
    if failure.operands or failure.backward:
        return None
    return Write("write", failure.raised_at, None, 0, 0, 0, 0, failure.step)
