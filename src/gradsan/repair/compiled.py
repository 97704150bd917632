"""Repairs a program that has compiled code.

An edit inside a region changes how it is compiled, and so its bits. Runs can be compared only if they are eager.
"""

from gradsan.findings.merge import identity
from gradsan.repair.reruns import Rerun, Reruns
from gradsan.repair.search import Outcome, Progress, search
from gradsan.torchfacts.nodes import INSIDE_COMPILED


def search_compiled(reruns: Reruns, first: Rerun, most_steps: int, progress: Progress) -> Outcome:
    """Like `search`, but with eager runs if they show the fault too. The result is then run compiled."""
    if not first.alarms or INSIDE_COMPILED not in first.report.coverage.unseen:
        return search(reruns, first, most_steps, progress)
    eager, found = reruns.eagerly(), first.alarms[0]
    again = eager.survey(first.workspace, most_steps)
    if not (identity(found) in map(identity, again.alarms) or (found.cause.inferred and again.alarms)):
        return search(reruns, first, most_steps, progress)
    progress.say("running compiled code eagerly, so that runs can be compared; `--no-eager` keeps it compiled")
    outcome = search(eager, again, most_steps, progress)
    if outcome.repairs:
        progress.say("running the repaired program compiled")
        is_mended = not (outcome.rerun.failed or outcome.rerun.alarms)
        outcome.rerun = reruns.survey(outcome.rerun.workspace, most_steps)
        if is_mended and (outcome.rerun.failed or outcome.rerun.alarms):
            for verdict in outcome.repairs:
                verdict.lower("unchecked", "the eager program is repaired, but the compiled one is not")
            progress.judged(outcome.repairs[-1])
    return outcome
