"""Which findings the user asked not to hear about."""

import re
from collections.abc import Iterator

from gradsan.findings.model import Finding, Place, Silenced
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


def silencing_comment(finding: Finding) -> Silenced | None:
    for place in (finding.cause, *(event.place for event in finding.events)):
        for line, directive in _directives(place):
            if directive["rules"] is None or finding.rule in map(str.strip, directive["rules"].split(",")):
                return Silenced(finding.rule, finding.message, place.file, line)
    return None


def _directives(place: Place) -> Iterator[tuple[int, re.Match[str]]]:
    text = "\n".join(place.source)
    for token in _STRING_OR_COMMENT.finditer(text):
        for directive in _DIRECTIVE.finditer(token["comment"] or ""):
            yield place.line + text.count("\n", 0, token.start()), directive
