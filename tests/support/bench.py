"""Feeds records to detectors by hand, with no training run and no tensor."""

from gradsan.history.log import History
from gradsan.history.values import Applied, Backward, Handle, Leaf, Optimizer, StackEntry
from gradsan.rules.base import Context
from gradsan.rules.detectors import Detectors


class Thing:
    """Stands for a tensor or an optimizer."""


def at(line):
    """A stack on a line of a program whose source is not available."""
    return (StackEntry(compile("", "train.py", "exec"), 0, line, "__main__", True),)


class Bench:
    """Also answers the rules' questions about names and values."""

    def __init__(self, *detectors):
        self.history, self.findings, self.names, self.values, self._things = History(), [], {}, {}, []
        self.context = Context(self.history, self, self, self.findings.append, self.findings.remove)
        self.detectors = Detectors(self.context, self._raise)
        self.feed, self.finish = self.detectors.feed, self.detectors.finish
        for detector in detectors:
            self.detectors.add(detector.__name__, detector)

    def _raise(self, part, fault):
        raise fault

    def _handle(self):
        self._things.append(Thing())
        return Handle(self._things[-1])

    def parameter(self, name, made_at):
        leaf = Leaf(self._handle(), True, "float32[2]", made_at, made_clock=self.history.tick())
        self.names[leaf], self.values[leaf] = name, 0
        return leaf

    def optimizer(self, leaves, made_at):
        optimizer = Optimizer("SGD", made_at, self._handle(), leaves, self.history.tick())
        self.history.optimizers[id(optimizer)] = optimizer
        for leaf in leaves:
            leaf.optimizers.append(optimizer)
        return optimizer

    def backward(self, leaves, stack):
        backward = Backward(stack, (), True, False, 0, self.history.tick(), self.history.step, reached=leaves)
        self.history.backwards.append(backward)
        for leaf in leaves:
            leaf.grad_clock, leaf.contributions = backward.clock, [*leaf.contributions, backward]
        self.feed(backward)
        return backward

    def step(self, optimizer, stack):
        applied = Applied(optimizer.leaves, optimizer, stack, 0, self.history.tick(), self.history.step)
        self.feed(applied)
        optimizer.has_stepped, optimizer.stepped_at, optimizer.stepped_clock = True, stack, applied.clock
        self.history.has_trained = True
        for leaf in optimizer.leaves:
            leaf.applied = self.history.latest_applied = applied
        self.history.step += 1

    @property
    def found(self):
        return [(finding.severity, finding.cause.line) for finding in self.findings]

    def of_leaf(self, leaf):
        return self.names[leaf]

    def holders(self, tensor, *, after_failure):
        return {}

    def checksums(self, leaves):
        return [self.values[leaf] for leaf in leaves]

    def checksums_for_later(self, leaves):
        return self.checksums(leaves).copy

    def gradient_sizes(self, leaves):
        return [1.0 if leaf.contributions else None for leaf in leaves]
