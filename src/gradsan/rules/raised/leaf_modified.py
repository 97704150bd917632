import ast

from gradsan.findings.model import Finding
from gradsan.history.failures import Failure
from gradsan.rules.base import Context, Rule
from gradsan.rules.shared.callers import site_for_no_grad
from gradsan.rules.shared.cuts import GRAD_SWITCHES
from gradsan.rules.shared.story import Story
from gradsan.rules.shared.words import written_words
from gradsan.rules.shared.writing import Writing, refused_write
from gradsan.source.flow import names_in
from gradsan.source.syntax import called_name, innermost
from gradsan.torchfacts.errors import ErrorKind

NAME = "leaf-modified"
_BOOKKEEPING = frozenset({"grad", "requires_grad", "requires_grad_", "retain_grad"})


def explain(failure: Failure, context: Context) -> list[Finding]:
    write = refused_write(failure, context)
    if write is None:
        return []
    writing = Writing.of(write, context)
    leaf = next((value.leaf for value in reversed(write.aliases) if value.leaf is not None), None)
    is_view = ErrorKind.VIEW_OF_LEAF_WRITTEN in failure.kinds and not (write.aliases and write.aliases[0].leaf)
    what = "a view of a leaf" if is_view else "a leaf"
    message = (
        f"{written_words(writing.name, write, context, 'this')} is {what} that requires grad, and is written in place"
    )
    story = Story(NAME, message, writing.cause, failure.step)
    writing.tell_option(story)
    if leaf is not None:
        kind = "parameter" if leaf.is_parameter else "leaf that requires grad"
        story.then(leaf.made_at, f"this makes a {kind}, {leaf.description}")
    writing.tell(story, "this would overwrite it while grad is on, so PyTorch raises", context)
    # Adding a term that has a graph is part of the forward pass. Anything else sets or updates the leaf.
    takes_graph = any(operand.value.tracked and operand.storage != write.storage for operand in failure.operands)
    is_trained = leaf is not None and (leaf.is_parameter or bool(leaf.optimizers))
    is_forward = write.module is not None or (takes_graph and (not is_trained or _is_used_on(writing)))
    if not is_forward and (site := site_for_no_grad(write, context.history)):
        advice = "an initialisation or an update is no part of the graph: do it with grad off"
        story.help(advice, "no-grad", site)
    made_at = innermost(leaf.made_at if leaf else ())
    if is_forward and not is_trained and made_at.keyword("requires_grad"):
        advice = "an accumulator gets its graph from what is added to it"
        story.help(advice, "drop-keyword", made_at, name="requires_grad")
    writing.suggest_new_tensor(story)
    return [story.finding]


def _is_used_on(writing: Writing) -> bool:
    """Whether the next statement computes with the written name, as a forward pass would."""
    statement = writing.syntax.statement
    around = writing.syntax.file.parents.get(statement) if writing.syntax.file and statement else None
    later = [node for node in getattr(around, "body", ()) if statement and node.lineno > statement.lineno]
    words = {called_name(part) for node in later[:1] for part in ast.walk(node)}
    return words.isdisjoint(_BOOKKEEPING | GRAD_SWITCHES) and any(writing.name in names_in(node) for node in later[:1])


RULE = Rule(
    NAME,
    "a leaf that requires grad is written in place",
    why="""
        A leaf is where gradients end up: a parameter, or a tensor made with `requires_grad=True`. Writing to one,
        or to a view of one, with grad on would make it part of its own graph, so PyTorch raises.

        Put an initialisation or a hand-written update under `torch.no_grad()`. In a forward pass, write to a new
        tensor. An accumulator needs no `requires_grad=True`: it gets its graph from what is added to it.
    """,
    example="""
        layer = nn.Linear(2, 2)
      - layer.weight.normal_(std=0.02)
      + with torch.no_grad():
      +     layer.weight.normal_(std=0.02)
    """,
    leaves_alone="Writes under `no_grad`, and `torch.nn.init`.",
    cannot_see="Where a leaf was made, if that was before watching began.",
    errors=(ErrorKind.LEAF_WRITTEN,),
    explain=explain,
    recipe="`gradsan.recipes.dcgan_init` initialises parameters under `no_grad`.",
)
