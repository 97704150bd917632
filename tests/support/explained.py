"""Runs a faulty program, and gives what its author would read."""

from dataclasses import dataclass

from forked import marked_lines, run_file, write_program

from gradsan.findings.model import Finding


@dataclass
class Told:
    finding: Finding

    @property
    def headline(self):
        return self.finding.message

    @property
    def labels(self):
        return [event.label for event in self.finding.events]

    @property
    def help(self):
        return "\n".join(remedy.message for remedy in self.finding.remedies)

    @property
    def edits(self):
        """The new lines of each remedy that has an edit."""
        edited = [remedy.changes for remedy in self.finding.remedies if remedy.changes]
        return [[line.partition("#")[0].strip() for change in each for line in change.new] for each in edited]


def explained(folder, program, rule):
    """The program's one alarm, which has to be of this rule and at the line marked `# guilty`."""
    path = write_program(folder, program)
    outcome = run_file(path)
    assert [(each.rule, each.cause.line) for each in outcome.alarms] == [(rule, *marked_lines(path))], outcome.stderr
    return Told(outcome.alarms[0])
