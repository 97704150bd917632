"""How records reach a detector."""

from bench import Bench

from gradsan.rules.base import Detector, handles
from gradsan.rules.detectors import Detectors


class Parent(Detector):
    @handles(int)
    def number(self, record):
        self.context.report(f"parent {1 // record}")

    @handles(str)
    def word(self, record):
        self.context.report("parent word")

    def finish(self):
        self.context.report("parent finish")


class Child(Parent):
    def word(self, record):
        self.context.report("child word")


def test_inherited_and_overridden_handlers_are_called_once():
    bench = Bench(Child)
    for record in (1, "a", 2.0):
        bench.feed(record)
    bench.finish()
    assert bench.findings == ["parent 1", "child word", "parent finish"]


def test_a_failing_detector_is_switched_off_and_the_others_go_on():
    class Other(Detector):
        @handles(int)
        def number(self, record):
            self.context.report(record)

    bench, faults = Bench(), []
    detectors = Detectors(bench.context, lambda part, fault: faults.append((part, type(fault))))
    detectors.add("parent", Parent)
    detectors.add("other", Other)
    detectors.feed(0)
    detectors.feed(1)
    detectors.finish()
    assert (faults, bench.findings) == ([("the rule parent", ZeroDivisionError)], [0, 1])
