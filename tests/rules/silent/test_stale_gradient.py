"""Gradients that are applied twice or never, from records and from programs."""

import pytest
from bench import Bench, at
from forked import run_file, write_program

from gradsan.history.evidence import GradientsCleared, GradientsRead
from gradsan.rules.silent.stale_gradient import StaleGradient

BACKWARD, CLEAR, STEP = at(3), at(4), at(5)

PROGRAM = """
    weight = torch.ones(4, requires_grad=True)
    for step in range(10):
        (weight * torch.randn(4)).square().sum().backward()
        with torch.no_grad():
            weight -= 0.01 * weight.grad
"""


def test_a_hand_written_update_is_told_to_clear_its_own_gradients(tmp_path):
    [finding] = run_file(write_program(tmp_path, PROGRAM)).alarms
    assert finding.rule == "stale-gradient"
    assert "set `.grad = None`" in repr(finding.remedies)
    assert run_file(write_program(tmp_path, PROGRAM + "        weight.grad = None\n")).findings == []


class Training(Bench):
    def __init__(self):
        super().__init__(StaleGradient)
        self.weight = self.parameter("weight", at(1))
        self.sgd = self.optimizer([self.weight], at(2))

    def run(self, actions):
        for action in actions.split():
            if action == "backward":
                self.backward([self.weight], BACKWARD)
            elif action == "step":
                self.step(self.sgd, STEP)
            elif action == "read":
                self.feed(GradientsRead(self.weight.contributions))
            else:
                self.feed(GradientsCleared(self.weight.contributions, self.weight, CLEAR))
                self.weight.contributions = []
        return self.found


@pytest.mark.parametrize(
    ("loop", "found"),
    [
        ("clear backward step", []),
        ("clear backward backward step", []),
        ("backward read clear backward step clear", []),
        ("backward step", [("warning", 3)]),
        ("backward clear step", [("warning", 4)]),
        ("clear backward clear backward step", [("warning", 4)]),
    ],
)
def test_the_order_of_a_loop_decides(loop, found):
    assert Training().run(f"{loop} " * 6) == found


def test_it_waits_for_the_third_repeat():
    training = Training()
    assert training.run("backward step " * 3) == []
    assert training.detectors.need_close_step()
    assert training.run("backward step") == [("warning", 3)]


def test_lost_passes_are_forgiven_once_they_are_rare():
    training = Training()
    assert training.run("backward clear step " * 4) == [("warning", 4)]
    assert training.run("backward step clear " * 20) == []
