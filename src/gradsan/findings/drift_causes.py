"""Works out which line made a weight differ between two ranks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from gradsan.findings.drifts import Drift
from gradsan.findings.traces import Act

# How a backward pass left the gradients, and how they were reduced by hand.
_UNREDUCED = ("no-sync", "local", "bypass", "again", "late")
PASSES = ("backward", "synced", *_UNREDUCED)
_REDUCTIONS = ("reduce", "reduce-copy", "reduce-to-one")


@dataclass(frozen=True)
class Cause:
    # A key of `drift_story.STORIES`.
    kind: str
    # None if the cause is how the weight was built.
    act: Act | None
    is_proved: bool = True
    # Which of the two ranks ran it, if only one did.
    only_on: int | None = None
    # What differs about it, on each of the two.
    values: tuple[str, str] | None = None


def cause_of(drift: Drift) -> Cause:
    starts = drift.agreed or (None, None)
    ours, theirs = (side.acts(start, end) for side, start, end in zip(drift.sides, starts, drift.parted, strict=True))
    both = ours, theirs
    if drift.agreed is None and not _last(ours, "step", *PASSES):
        is_late = drift.sides[0].weight.basis == "ddp" and not _last(ours, "wrap", "replicate")
        return Cause("late", None) if is_late else _at_start(both)
    if not drift.is_dated and (cause := _in_light_steps(drift, both)):
        return cause
    cause = (None if drift.same("applied") else _in_gradients(drift, both)) or _in_update(drift, both)
    # What only one rank was seen to do, the other may have done in a light step.
    if cause is None or (cause.only_on is not None and not drift.is_dated and cause.kind not in _UNREDUCED):
        ours = drift.sides[0].acts(None, drift.parted[0])
        fallback = _last(ours, "use" if drift.same("computed") is False else "step") or _last(ours, "step", *PASSES)
        cause = Cause("use" if fallback and fallback.kind == "use" else "unknown", fallback, is_proved=False)
    return cause


def _last(acts: Sequence[Act], *kinds: str) -> Act | None:
    return next((act for act in reversed(acts) if act.kind in kinds), None)


def _since(acts: list[Act], *kinds: str) -> list[Act]:
    last = max((at for at, act in enumerate(acts) if act.kind in kinds), default=-1)
    return acts[last + 1 :]


def _until_step(acts: list[Act]) -> list[Act]:
    return list(takewhile(lambda act: act.kind != "step", acts))


def _site(act: Act) -> tuple[str, int]:
    """Machines may keep the project in different folders."""
    return re.split(r"[/\\]", act.place.file)[-1], act.place.line


def _one_sided(both: Sequence[list[Act]], kind: str) -> Cause | None:
    """An act that only one of the ranks made, or that each made with another argument."""
    sites = [{_site(act): act for act in acts if act.kind == kind} for acts in both]
    for side, (ours, theirs) in enumerate((sites, sites[::-1])):
        for site, act in ours.items():
            if site not in theirs:
                return Cause(f"{kind} on some", act, only_on=side)
            if act.detail != theirs[site].detail and "reduced" not in {act.detail, theirs[site].detail}:
                return Cause(f"{kind} differs", act, values=(act.detail, theirs[site].detail))
    return None


def _on_all(acts: list[Act], kind: str, *, is_proved: bool) -> Cause | None:
    """An act that both made, with values of their own. Of several lines, any could be the one."""
    found = [act for act in acts if act.kind == kind]
    return Cause(kind, found[-1], is_proved and len(set(map(_site, found))) == 1) if found else None


def _at_start(both: Sequence[list[Act]]) -> Cause:
    both = [_since(acts, "wrap", "broadcast") for acts in both]
    cause = _one_sided(both, "write") or _on_all(both[0], "write", is_proved=False)
    return cause or Cause("start", None)


def _in_light_steps(drift: Drift, both: Sequence[list[Act]]) -> Cause | None:
    """Code that runs for the first time is always seen, and steps are always counted."""
    for side, acts in enumerate(both):
        known = {_site(act) for act in drift.sides[1 - side].trace.acts or ()}
        if new := _last([act for act in acts if _site(act) not in known], "write", "edit", "state"):
            return Cause(f"{new.kind} on some", new, only_on=side)
    before = [sample.step for sample in drift.agreed] if drift.agreed else [0, 0]
    ours, theirs = (sample.step - step for sample, step in zip(drift.parted, before, strict=True))
    side = int(theirs > ours)
    step = _last(drift.sides[side].acts(None, drift.parted[side]), "step")
    if step and ours != theirs:
        return Cause("step on some", step, is_proved=False, only_on=side)
    # What keeps the reduction from happening in later close steps has probably done so before.
    later = _last(drift.sides[0].acts(drift.agreed and drift.agreed[0], drift.sides[0].trace.samples[-1]), *PASSES)
    is_unreduced = later is not None and later.kind in _UNREDUCED and not _last(both[0], *_REDUCTIONS)
    return Cause(later.kind, later, is_proved=later in both[0]) if later and is_unreduced else None


def _in_gradients(drift: Drift, both: Sequence[list[Act]]) -> Cause | None:
    """The gradients that were applied differ, or are unknown."""
    computed, applied = drift.same("computed"), drift.same("applied")
    if not computed:
        for side, acts in enumerate(both):
            if cause := _unreduced(drift, acts):
                other = _unreduced(drift, both[1 - side])
                return cause if other else Cause(cause.kind, cause.act, cause.is_proved, only_on=side)
    edits = [_since(_until_step(_since(acts, *PASSES)), "reduce") for acts in both]
    is_reduced = bool(computed or _last(both[0], "reduce"))
    cause = _one_sided(edits, "edit")
    if all(_last(acts, "step") for acts in both):
        cause = cause or _one_sided(edits, "clear")
    elif any(_last(acts, "step") for acts in both):
        return None
    if applied is False and not cause and computed is False and not is_reduced and (hook := _last(both[0], "hook")):
        return Cause("hook", hook, is_proved=False)
    if cause is not None:
        return cause
    if applied is False and (is_reduced or _last(edits[0], "reduce-copy")):
        return _on_all(edits[0], "edit", is_proved=is_reduced)
    # Gradients that the program assigns, as from `autograd.grad`, pass through no reduction.
    is_assigned = computed is None and not (is_reduced or _last(both[0], "synced", *_REDUCTIONS))
    return _on_all(edits[0], "edit", is_proved=False) if is_assigned else None


def _unreduced(drift: Drift, acts: list[Act]) -> Cause | None:
    """Why this rank's gradient was not, or not wholly, reduced."""
    last, after = _last(acts, *PASSES), _until_step(_since(acts, *PASSES))
    if reduction := _last(after, *_REDUCTIONS):
        rest = _since(after, *_REDUCTIONS)
        if reduction.kind == "reduce-to-one":
            return Cause(reduction.kind, reduction)
        if reduction.kind == "reduce":
            return Cause("unawaited", reduction) if reduction.detail else None
        if _last(after, "reduce"):
            return None
        if reduction.detail:
            return Cause("unawaited", reduction)
        is_returned = any(act.kind in {"edit", "write"} and act.detail == "reduced" for act in rest)
        return None if is_returned else Cause("reduce-copy", reduction)
    if last is None:
        return None
    if early := _last(acts, "reduce"):
        return Cause("early", early)
    if last.kind in _UNREDUCED:
        return Cause(last.kind, last)
    if last.kind == "synced" or drift.sides[0].weight.basis == "dtensor":
        return None
    if drift.sides[0].weight.basis == "beside" and _last(acts, "outside"):
        return Cause("outside", None)
    others = _last(acts, "left-out")
    return Cause("left-out", others) if others else _reduced_elsewhere(drift)


def _reduced_elsewhere(drift: Drift) -> Cause | None:
    """A reduction that other steps make, or that comes after the update."""
    acts = drift.sides[0].acts(None, drift.sides[0].trace.samples[-1])
    reduction = _last(acts, *_REDUCTIONS)
    return Cause("skipped", reduction) if reduction else None


def _in_update(drift: Drift, both: Sequence[list[Act]]) -> Cause | None:
    """The gradients were equal, or nothing shows that they were not."""
    writes = [_since(acts, "broadcast") for acts in both]
    cause = _one_sided(writes, "write") or _one_sided(both, "step")
    if cause is not None:
        return cause
    ours, theirs = (sample.options for sample in drift.parted)
    step = _last(both[0], "step")
    earlier = [side.acts(None, sample) for side, sample in zip(drift.sides, drift.parted, strict=True)]
    loaded = _one_sided(earlier, "state")
    if step and (name := next((name for name in ours if theirs.get(name, ours[name]) != ours[name]), None)):
        values = f"`{name}` is {ours[name]}", theirs[name]
        if built := _one_sided(earlier, "optimizer"):
            return Cause("options", built.act, values=values)
        if uneven := loaded or _one_sided(both, "schedule") or _one_sided(earlier, "schedule"):
            return Cause(uneven.kind, uneven.act, only_on=uneven.only_on, values=values)
        setters = [act for act in earlier[0] if act.detail == name.rpartition(".")[2]]
        setter = _last(both[0], "schedule") or _last(setters, "set") or _last(earlier[0], "schedule") or step
        return Cause("options", setter, is_proved=False, values=values)
    return loaded or _on_all(writes[0], "write", is_proved=bool(drift.same("applied")))
