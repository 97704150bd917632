"""What `gradsan.check` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a function's gradients."""

    # The argument or parameter, such as "x" or "0.weight". None if it concerns the whole function.
    input: str | None
    kind: str
    message: str
    help: str
    # 2 if it is in the second derivatives.
    order: int = 1

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, repr=False)
class CheckResult:
    """True if the gradients are right. Print it to see what is wrong with them."""

    _summary: str
    problems: tuple[Problem, ...]
    # What passed with a reservation, or was left out.
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_wrong(self) -> None:
        """Raise an AssertionError that holds the report, unless the gradients are right."""
        __tracebackhide__ = True
        if self.problems:
            raise AssertionError(str(self))

    def __repr__(self) -> str:
        # The whole report, since this is what a notebook and a failed `assert` show.
        lines = [self._summary]
        for problem in self.problems:
            lines += [f"  {problem.kind}: {problem.message}", f"    help: {problem.help}"]
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])
