"""Turns the paths of a report into those of a repository, wherever the report is read."""

import os
from pathlib import Path

from gradsan.findings.checkout import real_path, repository_root
from gradsan.findings.report import Report


class RepositoryPaths:
    def __init__(self, report: Report, folder: Path) -> None:
        self._report, self._folder = report, folder
        self.root = repository_root(folder, report.findings)
        # Outermost first: a submodule's file belongs to the repository around it, if a run was made there too.
        self._recorded = sorted({Path(run.repository) for run in report.runs if run.repository})

    def relative(self, file: str) -> Path | None:
        """None for a file outside the repository. GitHub cannot show a symbolic link, so its target is given."""
        if file.startswith("<"):
            return Path(file)
        path = Path(self._report.real_paths.get(file, file))
        for root in self._recorded:
            if path.is_relative_to(root):
                return path.relative_to(root)
        for local in (Path(real_path(str(self._folder / path))), Path(os.path.normpath(self._folder / path))):
            if local.is_relative_to(self.root):
                return local.relative_to(self.root)
        return None if path.is_absolute() else path
