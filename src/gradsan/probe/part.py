"""The tools that hooks and recorders share. A sensor does not get these: it names the few that it needs."""

from dataclasses import dataclass

from gradsan.history.log import History
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.python.patches import Patches
from gradsan.probe.sensor import Sensors
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors
from gradsan.probe.state.threads import Threads
from gradsan.probe.state.tier import Tier


@dataclass(eq=False)
class Part:
    guard: Guard
    history: History
    outlet: Outlet
    patches: Patches
    sensors: Sensors
    stacks: Stacks
    tensors: Tensors
    threads: Threads
    tier: Tier
