"""Which findings the user asked not to hear about."""

import re
from collections.abc import Iterator

from gradsan.findings.model import Finding, Place
from gradsan.settings import Settings

# An excerpt may stop in mid-statement, which `tokenize` rejects. Skipping strings is all it takes to find comments.
_STRING_OR_COMMENT = re.compile(
    r"""(?P<quote>'{3}|"{3})(?:\\.|[^\\])*?(?:(?P=quote)|\Z)
      | '(?:\\.|[^\\'\n])*'
      | "(?:\\.|[^\\"\n])*"
      | (?P<comment>\#[^\n]*)""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(r"#\s*gradsan:\s*ignore(?:\s*\[(?P<rules>[^\]]*)\]|(?![\w-]|\s*\[))")


def is_selected(rule: str, settings: Settings) -> bool:
    return rule not in settings.ignore and (not settings.select or rule in settings.select)


def is_silenced(finding: Finding, settings: Settings) -> bool:
    """Whether `select`, `ignore` or a comment at one of the finding's places turns it off."""
    if not is_selected(finding.rule, settings):
        return True
    places = [finding.cause, *(event.place for event in finding.events)]
    return any(
        directive["rules"] is None or finding.rule in map(str.strip, directive["rules"].split(","))
        for place in places
        for directive in _directives(place)
    )


def _directives(place: Place) -> Iterator[re.Match[str]]:
    for token in _STRING_OR_COMMENT.finditer("\n".join(place.source)):
        yield from _DIRECTIVE.finditer(token["comment"] or "")
