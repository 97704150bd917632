from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.history.values import Value
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.callers import site_for_no_grad
from gradsan.rules.shared.story import KEEP_VALUES, Story
from gradsan.rules.shared.words import op_words, written_words
from gradsan.rules.shared.writing import Writing, refused_write
from gradsan.torchfacts.errors import ErrorKind
from gradsan.torchfacts.nodes import MODULE_HOOK
from gradsan.torchfacts.operators import UNSEEN

NAME = "view-modified"
_VIEWS = {
    ErrorKind.VIEW_FROM_HOOK: "a view made by a full backward hook",
    ErrorKind.VIEW_FROM_FUNCTION: "a view returned by a custom Function",
    ErrorKind.VIEW_FROM_NO_GRAD: "a view made with grad off",
    ErrorKind.VIEW_FROM_INFERENCE_MODE: "a view made with grad off",
}


def explain(failure: Failure, context: Context) -> list[Finding]:
    broken = next((operand for operand in failure.operands if operand.kind == "invalid view"), None)
    is_late = ErrorKind.VIEW_BASE_WRITTEN in failure.kinds
    write, view = refused_write(failure, context), None
    if is_late:
        storages = {broken.storage} if broken else {operand.storage for operand in failure.operands}
        view = broken.value if broken else None
        since = view.clock if view and view.op is not UNSEEN else 0
        writes = [w for w in context.history.writes if w.bumped_version and w.storage in storages and w.clock > since]
        write = (writes[0] if since else writes[-1]) if writes else None
    elif write is not None and write.aliases:
        view = next((v for v in write.aliases if _is_restricted(v)), write.aliases[0])
    if write is None:
        return []
    writing = Writing.of(write, context)
    kind = _kind_of_view(failure, view)
    name = written_words(writing.name, write, context, "this")
    message = f"writing to {name} invalidates {kind}" if is_late else f"{name} is {kind}, and is written in place"
    story = Story(NAME, message, writing.cause, write.step)
    writing.tell_option(story)
    is_told = any(value is view for _, _, value in writing.alias_events())
    if view is not None and view.op is not UNSEEN and not is_told:
        maker = "a full backward hook" if view.op.name.startswith(MODULE_HOOK) else op_words(view.op.name)
        story.then(view.stack, f"{maker} returns a view whose graph cannot be rewritten", view.step)
    label = "this writes to the memory that it views" if is_late else "this writes to it, and raises"
    writing.tell(story, label, context)
    if is_late:
        story.then(failure.stack, "this uses the view, and raises", failure.step)
    if (
        ErrorKind.VIEW_FROM_NO_GRAD in failure.kinds
        and not is_late
        and (site := site_for_no_grad(write, context.history))
    ):
        story.help("if the write is no part of the graph, do it with grad off too", "no-grad", site)
    writing.suggest_new_tensor(story)
    if view is not None and view.op is not UNSEEN and not is_told:
        story.help("make a copy instead of a view", "clone-result", view.stack, goal=KEEP_VALUES)
    return [story.finding]


def _is_restricted(value: Value) -> bool:
    return value.grad_off is not None or value.op.name.endswith(("apply", "chunk", "split", "unbind"))


def _kind_of_view(failure: Failure, view: Value | None) -> str:
    maker = f" from {op_words(view.op.name)}" if view and _is_restricted(view) else ""
    return next((words for kind, words in _VIEWS.items() if kind in failure.kinds), f"one of several views{maker}")


RULE = Rule(
    NAME,
    "a view whose graph PyTorch cannot rewrite is written in place, or its base is",
    why="""
        After a write to a view or its base, PyTorch rebuilds the view's graph. It cannot do that for the results
        of `chunk`, `split` and `unbind` (iterating over a tensor unbinds it), for views made under `no_grad`, or
        for views that a custom Function returns. A full backward hook puts its module's output through such a
        Function. The error comes at the write, or later when the view is used.

        Write to a new tensor, or clone the view first.
    """,
    example="""
        mean, spread = nn.Linear(2, 4)(torch.randn(3, 2)).chunk(2, dim=1)
      - spread.clamp_(-1, 1)
      + spread = spread.clamp(-1, 1)
        (mean * spread).sum().backward()
    """,
    leaves_alone="Writes to ordinary slices and reshapes.",
    cannot_see="Views made inside TorchScript.",
    errors=(ErrorKind.VIEW_RESTRICTED,),
    explain=explain,
)
