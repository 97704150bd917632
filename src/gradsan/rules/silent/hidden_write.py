import ast
import math

from gradsan.findings.graph import Saved
from gradsan.findings.model import Finding
from gradsan.history.events import Update, Write
from gradsan.history.evidence import ChangedSave, SavesCompared
from gradsan.history.failures import Overwritten
from gradsan.history.values import Stack, Value
from gradsan.rules.base import Context, Detector, RepairCheck, Rule, handles
from gradsan.rules.raised.saved_tensor_modified import (
    saving_words,
    suggest_keeping,
    suggest_reordering,
    tell_other_savers,
)
from gradsan.rules.shared.graphs import around_call
from gradsan.rules.shared.story import KEEP_VALUES, Story
from gradsan.rules.shared.words import leaf_words, leaves_words, value_words, written_words
from gradsan.rules.shared.writing import Writing
from gradsan.sketch.nodes import overwritten
from gradsan.source.arrays import find_array_write
from gradsan.source.syntax import Syntax, called_name, definition_of, innermost

NAME = "hidden-write"
_READS = "backward reads the new values, and PyTorch says nothing"


class HiddenWrite(Detector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._told: set[Stack] = set()
        # By the line that wrote. They wait for the rest of their pass, since several nodes may have saved one tensor.
        self._changes: dict[Stack, list[ChangedSave]] = {}

    @handles(ChangedSave)
    def changed(self, event: ChangedSave) -> None:
        written_at = (event.culprit if isinstance(event.culprit, tuple) else event.culprit.stack)[:1]
        if written_at not in self._told:
            self._changes.setdefault(written_at, []).append(event)

    @handles(SavesCompared)
    def compared(self, event: SavesCompared) -> None:
        changes, self._changes = self._changes, {}
        self._told.update(changes)
        for events in changes.values():
            self.context.report(_tell(events, self.context))


def _tell(events: list[ChangedSave], context: Context) -> Finding:
    events = sorted(events, key=lambda each: each.maker.clock if each.maker else math.inf)
    event, culprit = events[0], events[0].culprit
    if event.route == "ctx":
        story = _tell_attribute(event)
    elif isinstance(culprit, Update):
        story = _tell_step(event, culprit, context)
    elif isinstance(culprit, Write):
        story = _tell_write(event, culprit, [other.maker for other in events[1:]], context)
    else:
        story = _tell_array(event, culprit, context)
    story.then(event.backward.stack, _READS, event.backward.step)
    every = list(dict.fromkeys(leaf for each in events for leaf in each.affected))
    if affected := [leaf for leaf in every if leaf in event.backward.reached] or every:
        story.note(f"the wrong gradient reaches {leaves_words(affected, context)}")
    saved = Saved(event.name, event.description, event.size, "overwritten")
    story.finding.graph = around_call(event.backward.roots, event.maker, overwritten(event.name), context, saved)
    return story.finding


def _headline(name: str, how: str) -> str:
    return f"{name} is overwritten {how} before backward reads it, so the gradient is silently wrong"


def _tell_save(story: Story, event: ChangedSave) -> Story:
    saving = saving_words(event.node, event.name, event.description, event.maker)
    return story.then(event.maker.stack, saving, event.maker.step) if event.maker else story.note(saving)


def _tell_write(event: ChangedSave, write: Write, others: list[Value | None], context: Context) -> Story:
    writing = Writing.of(write, context)
    how = "in place"
    if write.op.startswith("dist."):
        how = "by a collective"
    elif write.op == "set.data" or any(alias.op.name == "data" for alias in write.aliases):
        how = "through `.data`"
    written = written_words(writing.name and writing.name.removesuffix(".data"), write, context)
    name = leaf_words(event.owner, context) if event.owner else written
    story = _tell_save(Story(NAME, _headline(name, how), writing.cause, write.step), event)
    tell_other_savers(story, event.maker, others)
    writing.tell(story, "this changes it, unseen by PyTorch's version check", context)
    if event.owner is not None and event.owner.applied is not None and event.owner.applied.by is write.caller:
        suggest_reordering(story, write, event.backward.stack, context)
    else:
        saved = Overwritten(event.name, write.storage, 0, event.description, event.size, event.value)
        suggest_keeping(story, writing, event.maker, saved, event.backward.stack, context, others)
    return story


def _tell_step(event: ChangedSave, update: Update, context: Context) -> Story:
    name = leaf_words(event.owner, context) if event.owner else "a parameter"
    story = _tell_save(Story(NAME, _headline(name, "by a fused optimizer"), update.stack, update.step), event)
    label = f"{update.optimizer.name} updates it; with `fused=True` that raises no version"
    story.then(update.stack, label, update.step)
    suggest_reordering(story, update, event.backward.stack, context)
    return story


def _tell_array(event: ChangedSave, shared: Stack, context: Context) -> Story:
    share, write = innermost(shared), find_array_write(shared)
    # A node that saved its result does not keep the Python object.
    value = event.value or (event.maker if event.name.startswith("result") else None)
    name = value_words(value, context, "a saved tensor")
    story = Story(NAME, _headline(name, "through NumPy"), write or share, event.backward.step)
    sharing = share, "the array and the tensor are the same memory"
    is_exported = called_name(share.node) == "numpy" or share.package_of(share.node) == "numpy"
    _tell_save(story, event).then(*sharing) if is_exported else _tell_save(story.then(*sharing), event)
    if write is not None:
        story.then(write, "this writes to the array")
    return story.help("make a copy", "clone-result", share, goal=KEEP_VALUES)


def _attribute_store(event: ChangedSave) -> Syntax | None:
    """The value in `ctx.name = value`."""
    for code in event.function.forwards if event.function else ():
        definition = definition_of(code)
        for node in ast.walk(definition.node) if definition.node else ():
            if isinstance(node, ast.Assign):
                targets, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
                values = values if len(values) == len(targets) else [node.value] * len(targets)
                for target, value in zip(targets, values, strict=True):
                    if isinstance(target, ast.Attribute) and target.attr == event.name:
                        return definition.at(value)
    return None


def _tell_attribute(event: ChangedSave) -> Story:
    assert event.maker is not None
    store, culprit = _attribute_store(event), event.culprit
    written = () if isinstance(culprit, tuple) else culprit.stack
    message = _headline(f"`ctx.{event.name}`", "in place")
    story = Story(NAME, message, written or store or event.maker.stack, event.backward.step)
    story.then(store or event.maker.stack, f"`ctx.{event.name}` keeps this {event.description} with no version check")
    story.then(written, "this overwrites it")
    message = "use `ctx.save_for_backward`, so that PyTorch raises at such a write"
    if store is None:
        return story.help(message)
    story.help("keep a copy", "clone-result", store, goal=KEEP_VALUES)
    return story.help(message, "save-for-backward", store, goal=KEEP_VALUES)


RULE = Rule(
    NAME,
    "a tensor that backward needs was changed behind PyTorch's back",
    why="""
        PyTorch notices an overwritten tensor by its version counter. Some writes leave that counter alone: those
        through `.data` or a NumPy array, `tensor.data = ...`, optimizers built with `fused=True`, and collectives such
        as `all_reduce`. A tensor kept as a `ctx` attribute is never checked. Backward then uses the new values, and
        the gradient is wrong with no error.

        gradsan reports this only when it has compared the values, at a node that really ran.
    """,
    example="""
        x = torch.randn(4, requires_grad=True)
        h = torch.sigmoid(x)
      - h.data.mul_(2)
      + h = h * 2
        h.sum().backward()
    """,
    leaves_alone="""
        Writes before the save or after the backward, such as initialisation, clipping and moving averages. Writes to
        other elements of the same storage, and values that are put back, as with sharded weights. Tensors that the
        formula does not read, such as running statistics, and those that your own saved-tensor hooks packed.
    """,
    cannot_see="""
        Writes by C++ extensions, and by a compiled graph without raising the version. The NumPy statement itself, which
        is inferred from the source. Of a tensor with more than 8,192 elements, only a sample of 1,024 and the sum are
        compared. Each line is checked in the first 4 steps in which it runs, then in every 100th, and always once it
        has touched a saved tensor.
    """,
    detector=HiddenWrite,
    sensors=("gradients", "overwrites", "ctx_attributes"),
    repair_check=RepairCheck.SAME_AS_REFERENCE,
)
