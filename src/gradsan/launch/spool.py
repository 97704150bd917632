"""The supervisor's end of the spool: follow the files that the watched processes write."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradsan.findings.health import Health
from gradsan.findings.health_log import HealthLog, Sample
from gradsan.findings.health_merge import merge_health
from gradsan.findings.merge import merge_findings
from gradsan.findings.model import Coverage, Finding
from gradsan.findings.report import Crash, Process
from gradsan.findings.traces import Trace


@dataclass
class _Record:
    """One line: coverage, a crash, news of a trace, a sample, a finding under its key, or a key to withdraw."""

    pid: int
    rank: int | None
    coverage: Coverage | None = None
    crash: Crash | None = None
    trace: Trace | None = None
    sample: Sample | None = None
    key: str = ""
    finding: Finding | None = None
    if_fatal: bool = False


@dataclass
class _Stream:
    offset: int = 0
    process: Process | None = None
    records: dict[str, _Record] = field(default_factory=dict)
    # One for each default group that the process has been in.
    traces: list[Trace] = field(default_factory=list)
    log: HealthLog = field(default_factory=HealthLog)


class Spool:
    def __init__(self, folder: Path, program: str = "...") -> None:
        """`program` is how `gradsan run` was told what to run."""
        self._folder, self._program = folder, program
        self._streams: dict[Path, _Stream] = {}
        self._seen_failures: set[Path] = set()
        # What kept gradsan from watching, each reason once.
        self.problems: list[str] = []

    def poll(self) -> bool:
        """Read what is new, and tell whether there was anything."""
        changed = False
        for path in sorted(self._folder.glob("*")):
            try:
                changed |= self._read_failure(path) if path.suffix == ".failed" else self._read_stream(path)
            except OSError as error:
                self.add_problem(f"lost the findings of a process: {error.strerror}")
        return changed

    def processes(self) -> list[Process]:
        return [stream.process for stream in self._streams.values() if stream.process]

    def traces(self) -> list[Trace]:
        """By job and rank. A launcher may start the same job several times, so each start gets a number."""
        starts: Counter[tuple[str, int, int]] = Counter()
        traces = []
        for trace in (trace for stream in self._streams.values() for trace in stream.traces):
            starts[key := (trace.job, trace.world, trace.rank)] += 1
            traces.append(replace(trace, job=f"{trace.job}#{starts[key]}"))
        return sorted(traces, key=lambda trace: (trace.job, trace.rank))

    def health(self) -> Health | None:
        parts: list[Health] = []
        streams = [(each.process.rank, each.log) for each in self._streams.values() if each.process]
        # What the ranks so far have given, so that a replica's series need not be unpacked.
        ranks, given = set(), set[tuple[str, int]]()
        for rank, log in sorted(streams, key=lambda pair: (pair[0] is None, -pair[1].last_step, pair[0])):
            is_new_rank = rank is not None and rank not in ranks
            parts.append(part := log.health(without=given if is_new_rank else ()))
            part.ranks = [] if rank is None else [rank]
            ranks.add(rank)
            given.update((each.name, each.shards[0]) for each in part.parameters if is_new_rank)
        return merge_health(parts)

    def findings(self, *, failed: bool | None, others: Iterable[Finding] = ()) -> list[Finding]:
        """The merged findings. `failed` is None while the program runs: what depends on its end is left out."""
        found = list(others)
        for stream in self._streams.values():
            for record in stream.records.values():
                if record.finding is None or (record.if_fatal and failed is None):
                    continue
                finding = record.finding
                if record.if_fatal and not failed:
                    finding = replace(finding, severity="note")
                if record.rank is not None:
                    finding = replace(finding, ranks=[record.rank])
                found.append(finding)
        return merge_findings(found)

    def add_problem(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def _read_failure(self, path: Path) -> bool:
        if path in self._seen_failures or not (text := path.read_text("utf-8", "replace")):
            return False
        self._seen_failures.add(path)
        self.add_problem(f"could not attach, so a process ran unwatched: {text.splitlines()[0]}")
        return True

    def _read_stream(self, path: Path) -> bool:
        stream = self._streams.setdefault(path, _Stream())
        if path.stat().st_size == stream.offset:
            return False
        with path.open("rb") as file:
            file.seek(stream.offset)
            # A line without its end is still being written, or its writer was killed.
            *lines, _ = file.read().split(b"\n")
        for line in lines:
            stream.offset += len(line) + 1
            self._apply(stream, line)
        return bool(lines)

    def _apply(self, stream: _Stream, line: bytes) -> None:
        import msgspec

        try:
            record = msgspec.convert(json.loads(line), _Record)
        except (ValueError, msgspec.ValidationError) as error:
            self.add_problem(f"skipped a damaged record from a watched process: {error}")
            return
        process = stream.process = stream.process or Process(record.pid)
        if record.rank is not None:  # the process group may be gone by the last record
            process.rank = record.rank
        if record.coverage is not None:
            process.coverage = record.coverage
        elif record.crash is not None:
            process.crash = record.crash
        elif record.trace is not None:
            # A trace begins with a record that has no lists.
            if record.trace.acts is None:
                stream.traces.append(record.trace)
            elif stream.traces:
                stream.traces[-1].extend(record.trace)
        elif record.sample is not None:
            stream.log.add(record.sample)
        elif record.finding is None:
            stream.records.pop(record.key, None)
        else:
            record.rank = process.rank
            self.offer_confirmation(record.finding)
            stream.records[record.key] = record

    def offer_confirmation(self, finding: Finding) -> None:
        if steps := finding.watch_steps:
            finding.notes.append(f"to confirm what is inferred: gradsan run --watch-steps {steps} {self._program}")
