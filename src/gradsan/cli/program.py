"""Tell gradsan's options from the program's command line."""

import os
import sys

import click

from gradsan.common.errors import InputError


class ProgramCommand(click.Command):
    """A command that ends in `SCRIPT ...`, `-m MODULE ...` or `-- COMMAND ...`, which it gets as `command`.

    Click never sees that part: it would take the program's `--help`, and drop its `--`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, click.Option)]
        with_value = {name for option in options if not option.is_flag for name in option.opts}
        end = 0
        while end < len(args) and _is_option(args[end]):
            end += 2 if args[end] in with_value else 1
        rest = super().parse_args(ctx, args[:end])
        if not ctx.resilient_parsing:
            ctx.params["command"] = _command(args[end:])
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT | -m MODULE | -- COMMAND)", "[ARGS]..."]


def _is_option(word: str) -> bool:
    return word.startswith("-") and word not in ("-", "--") and not word.startswith("-m")


def _command(words: list[str]) -> list[str]:
    if words in ([], ["--"], ["-m"]):
        raise InputError("nothing to run; give a SCRIPT, -m MODULE or -- COMMAND")
    first = words[0]
    if first == "--":
        return words[1:]
    if not first.startswith("-") and not os.path.exists(first):
        from shutil import which

        hint = f"; to run a command, write `-- {first} ...`" if which(first) else ""
        raise InputError(f"no such script: {first}{hint}")
    return [sys.executable, *words]
