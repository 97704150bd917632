"""The report files that `run` and `report` read and write."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from gradsan.common.errors import InputError
from gradsan.findings.baseline import compare_with_baseline
from gradsan.findings.report import Report
from gradsan.findings.storage import check_writable, is_device, read_report, write_report, write_text
from gradsan.render.health.tensorboard import prepare, write_events

_FORMATS = {"json": "JSON", "html": "one offline HTML page", "sarif": "SARIF 2.1.0"}


def options(command: Callable[..., Any]) -> Callable[..., Any]:
    path = click.Path(path_type=Path)
    known = "Fail only on findings that are not in this report."
    command = click.option("--baseline", metavar="FILE.json", type=path, help=known)(command)
    series = "Also write how each layer trained as TensorBoard scalars."
    command = click.option("--tensorboard", metavar="DIR", type=path, help=series)(command)
    for name, words in reversed(_FORMATS.items()):
        also = f"Also write the report as {words}."
        command = click.option(f"--{name}", metavar="FILE", type=path, help=also)(command)
    return command


def check_targets(targets: dict[str, Path]) -> None:
    """Each file that a command is to write, by its option."""
    for name, path in targets.items():
        check_writable(path)
        if path.suffix == ".py":  # `--json train.py ...`, with the report's name forgotten
            raise InputError(f"--{name} would overwrite {path.name}; give it a name such as report.{name}")
    if len({path.resolve() for path in targets.values()}) < len(targets):
        raise InputError("two reports would go to the same file")


@dataclass
class ReportFiles:
    targets: dict[str, Path]
    baseline: Report | None
    baseline_name: str = ""
    tensorboard: Path | None = None

    @classmethod
    def take(cls, flags: dict[str, Any]) -> "ReportFiles":
        """Removes its own flags, and fails now rather than after the run."""
        targets = {name: path.absolute() for name in _FORMATS if (path := flags.pop(name))}
        check_targets(targets)
        baseline = flags.pop("baseline")
        files = cls(targets, read_report(baseline), baseline.name) if baseline else cls(targets, None)
        if folder := flags.pop("tensorboard"):
            files.tensorboard = folder.absolute()
            prepare(files.tensorboard)
        return files

    def keep_current(self, report: Report) -> None:
        """Write an unfinished report. A pipe gets only the last one, and only that one's failures are told."""
        files = {name: path for name, path in self.targets.items() if not is_device(path) and not _is_stream(path)}
        replace(self, targets=files, tensorboard=None).complete(report)

    def complete(self, report: Report) -> list[InputError]:
        """Compare with the baseline, and write each file that can be written."""
        if self.baseline is not None:
            compare_with_baseline(report.findings, self.baseline)
            report.baselines = [self.baseline_name]
        errors = []
        for name, path in (self.targets | ({"tensorboard": self.tensorboard} if self.tensorboard else {})).items():
            try:
                _write(report, name, path)
            except InputError as error:
                errors.append(error)
        return errors


def _is_stream(path: Path) -> bool:
    """As `/dev/stdout` is, also when it leads to a file. Replacing that file would cut the program's output off."""
    return path.parts[1:2] in {("dev",), ("proc",)} and path.is_symlink()


def _write(report: Report, name: str, path: Path) -> None:
    if name == "html":
        from gradsan.render.html import page

        write_text(page(report), path)
    elif name == "sarif":
        from gradsan.render.sarif import sarif

        write_text(sarif(report, Path.cwd()), path)
    elif name == "tensorboard":
        write_events(report.health, path)
    else:
        write_report(report, path)
