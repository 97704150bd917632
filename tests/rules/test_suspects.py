"""Suspect, wait, report, withdraw."""

from dataclasses import dataclass

import pytest
from bench import Bench

from gradsan.rules.base import Detector, handles
from gradsan.rules.suspects import Suspect, Suspects


@dataclass(eq=False)
class Repeated(Suspect):
    patience, patience_at_exit = 3, 2
    word: str


class Repeats(Detector):
    def __init__(self, context):
        super().__init__(context)
        self.suspects = Suspects(self, lambda suspect: None if suspect.word == "innocent" else suspect.word)

    @handles(str)
    def heard(self, word):
        suspect = self.suspects.setdefault(word.lower().strip("!"), Repeated(word))
        if word.isupper():
            self.suspects.withdraw(suspect, may_return=word.endswith("!"))
        else:
            suspect.evidence, suspect.seen_step = suspect.evidence + 1, self.context.history.step
            self.suspects.review(suspect)


def hear(words):
    bench = Bench(Repeats)
    for word in words.split():
        bench.feed(word)
    return bench


@pytest.mark.parametrize(
    ("words", "during", "at_exit"),
    [
        ("a", [], []),
        ("a a b", [], ["a"]),
        ("a a a a a", ["a"], ["a"]),
        ("innocent innocent innocent", [], []),
        ("a a a A a", [], []),
        ("a a a A! a", ["a"], ["a"]),
    ],
)
def test_what_stands(words, during, at_exit):
    bench = hear(words)
    assert bench.findings == during
    bench.finish()
    bench.finish()
    assert bench.findings == at_exit


def test_steps_stay_close_only_for_a_recent_open_suspect():
    assert not hear("a a a").detectors.need_close_step()
    bench = hear("a")
    assert bench.detectors.need_close_step()
    bench.history.step += 3
    assert not bench.detectors.need_close_step()
