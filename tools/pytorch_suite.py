"""Runs PyTorch's own test/test_autograd.py alone and under `gradsan run`, and lists the tests that end differently.

    python tools/pytorch_suite.py CHECKOUT [-k TEXT] [--every-step] [-v]

CHECKOUT is PyTorch's source at the tag of the installed release. The exit status is 1 if a test differs that
docs/limits.md does not name.
"""

import argparse
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
import unittest
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

LIMITS = Path(__file__).parents[1] / "docs" / "limits.md"
SUITE = "test_autograd"
# As the first argument, it makes this script the process that runs the tests.
CHILD = "--as-child"


class Outcome(NamedTuple):
    status: str
    details: str = ""


def tests_in(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for test in suite:
        yield from tests_in(test) if isinstance(test, unittest.TestSuite) else [test]


def name_of(test: unittest.TestCase) -> str:
    return ".".join(test.id().split(".")[-2:])


def read_log(log: Path) -> dict[str, Outcome]:
    return {name: Outcome(*outcome) for name, *outcome in map(json.loads, log.read_text().splitlines())}


def outcome_of(test: unittest.TestCase) -> Outcome:
    result = unittest.TestResult()
    unittest.TestSuite([test]).run(result)
    if problems := result.errors + result.failures:
        return Outcome("failed", problems[0][1])
    return Outcome("skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed")


def run_tests(folder: str, log: Path, pattern: str) -> None:
    """Run the tests that the log lacks. Each counts as crashed until it has ended."""
    sys.argv[1:], sys.path[0], sys.dont_write_bytecode = [], folder, True
    done = read_log(log)
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(SUITE))
    with log.open("a") as lines:
        for test in tests_in(suite):
            name = name_of(test)
            if name not in done and re.search(pattern, name):
                print(json.dumps([name, "crashed"]), file=lines, flush=True)
                print(json.dumps([name, *outcome_of(test)]), file=lines, flush=True)


def run_suite(launcher: list[str], folder: Path, pattern: str) -> dict[str, Outcome]:
    """All tests in one process. After a crash, another goes on with the next test."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "outcomes.jsonl")
        log.touch()
        command = [sys.executable, *launcher, os.path.abspath(__file__), CHILD, str(folder), str(log), pattern]
        outcomes: dict[str, Outcome] = {}
        broken: dict[str, Outcome] = {}
        while True:
            count = len(outcomes)
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
            outcomes = read_log(log)
            if not outcomes:
                sys.exit(f"no test ran\n{done.stderr}")
            # An internal error changes no outcome, but must not go unnoticed.
            broken |= dict.fromkeys(re.findall(r"gradsan: switched off.*", done.stderr), Outcome("failed"))
            if len(outcomes) == count or list(outcomes.values())[-1].status != "crashed":
                return outcomes | broken


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("-k", dest="pattern", default="", help="only the tests whose names match this expression")
    parser.add_argument("--every-step", action="store_true", help="watch closely throughout")
    parser.add_argument("-v", "--verbose", action="store_true", help="show the traceback of each test that differs")
    options = parser.parse_args()
    folder = options.checkout.resolve() / "test"
    if not (folder / f"{SUITE}.py").is_file():
        parser.error(f"{folder} has no {SUITE}.py")
    alone = run_suite([], folder, options.pattern)
    watched = run_suite(["-m", "gradsan", "run", *["--every-step"] * options.every_step], folder, options.pattern)
    known = set(re.findall(r"`([\w.]+)`", LIMITS.read_text()))
    differing = [name for name in alone | watched if alone.get(name, ())[:1] != watched.get(name, ())[:1]]
    for name in differing:
        before, after = alone.get(name, Outcome("absent")), watched.get(name, Outcome("absent"))
        print(f"{name}: {before.status} alone, {after.status} watched{' (known)' * (name in known)}")
        if options.verbose:
            print(after.details or before.details)
    counts = ", ".join(f"{count} {status}" for status, count in Counter(o.status for o in alone.values()).items())
    print(f"{len(differing)} of {len(alone)} tests differ. Alone: {counts}")
    return int(not known.issuperset(differing))


if __name__ == "__main__":
    if sys.argv[1:2] == [CHILD]:
        run_tests(sys.argv[2], Path(sys.argv[3]), sys.argv[4])
    else:
        sys.exit(main())
