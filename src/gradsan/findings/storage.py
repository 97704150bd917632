"""Read and write the JSON report. Never imported inside the user's process."""

import json
import os
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from gradsan.common.errors import InputError
from gradsan.findings.health import Health, check_shapes, spelled_out
from gradsan.findings.report import FORMAT, Report


def check_writable(path: Path) -> None:
    """Fail now rather than after hours of training."""
    try:
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"cannot write {path}: Permission denied")
        if not is_device(path):
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def write_report(report: Report, path: Path) -> None:
    # The health is the last key. With each number on a line of its own, it would be three times as long.
    rest = json.dumps(asdict(replace(report, health=None)), indent=2).removesuffix("null\n}")
    write_text(rest + json.dumps(spelled_out(report.health), separators=(",", ":")) + "\n}\n", path)


def write_text(text: str, path: Path) -> None:
    write_bytes(text.encode("utf-8", "backslashreplace"), path)


def write_bytes(data: bytes, path: Path) -> None:
    """Replace the file in one move, so that no reader sees half a report."""
    try:
        if is_device(path):
            path.write_bytes(data)
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".gradsan-{os.getpid()}.tmp")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def read_report(path: Path) -> Report:
    import msgspec

    try:
        # Unlike msgspec's parser, this one takes a BOM, UTF-16, and file names that are not Unicode.
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    number = data.get("format") if isinstance(data, dict) else None
    if type(number) is not int or number < 1:
        raise InputError(f"{path} is not a gradsan report: it has no format number")
    if number > FORMAT:
        raise InputError(f"{path} has report format {number}, and this gradsan reads format {FORMAT}; upgrade gradsan")
    try:
        report = msgspec.convert({**data, "health": None}, Report)
        if data.get("health") is not None:
            # Only a lax conversion takes the string "NaN" for a number.
            report.health = msgspec.convert(data["health"], Health, strict=False)
            check_shapes(report.health)
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"{path} is a damaged report: {error}") from None
    return report


def is_device(path: Path) -> bool:
    """A pipe or the like, which is written to and never replaced."""
    return path.exists() and not path.is_file()
