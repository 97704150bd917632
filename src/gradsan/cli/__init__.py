"""The `gradsan` command."""

import os
import sys

__all__ = ["main"]


def main() -> None:
    # `python -m` and PYTHONPATH put the user's folders first, where a `random.py` or `click.py` would
    # shadow our imports. The program gets its own interpreter, so it does not see this.
    theirs = {os.path.abspath(entry) for entry in (".", *os.environ.get("PYTHONPATH", "").split(os.pathsep))}
    sys.path.sort(key=lambda entry: os.path.abspath(entry) in theirs)

    from gradsan.cli.app import dispatch

    dispatch()
