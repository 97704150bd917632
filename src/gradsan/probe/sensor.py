"""What a sensor is, and how the hooks reach the sensors without knowing them."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from gradsan.history.events import Clip, Update, Write
from gradsan.history.failures import Failure, Function
from gradsan.history.values import Backward, Leaf, Stack, Value
from gradsan.probe.graph.walk import Pass
from gradsan.probe.guard import Guard
from gradsan.torchfacts.operators import Op


class Sensor:
    """Gathers one kind of evidence, and emits it as records through an `Outlet`.

    The parameters of its `__init__` name, by their types, the tools that it is given. It overrides the methods below
    that it needs. They are called with torch function overrides off, and only in close steps unless they say so.
    """

    # For the line that says it is switched off, as in "checks of checkpoints".
    subject: ClassVar[str] = ""
    # Whether it hooks nodes, which needs private APIs.
    hooks_nodes: ClassVar[bool] = False
    # The names of the operations that `called` is told of.
    watches: ClassVar[frozenset[str]] = frozenset()

    @property
    def is_suspicious(self) -> bool:
        """Whether it needs the next step to be a close one."""
        return False

    def install(self) -> None:
        """Patch what no hook covers."""

    def called(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        """One of the operations that it `watches` has made, written or handed back this value."""

    def computed(self, value: Value) -> None:
        """A call took a marked value."""

    def computed_without_graph(self, value: Value) -> None:
        """A call made a tensor that does not require grad."""

    def added_to_graph(self, inputs: tuple[Value, ...], stack: Stack) -> None:
        """Such a call made a node, and all its results are recorded."""

    def shared_with_array(self, value: Value) -> None:
        """This call made a tensor from an array, or an array from a tensor, without a copy."""

    def parameter_made(self, leaf: Leaf, sources: tuple[Value, ...]) -> None:
        """In any step."""

    def function_applied(self, function: Function, ctx: Any, maker: Value, result: Any) -> None:
        """One of the user's Functions, or a reentrant checkpoint, has made a node."""

    def writing(self, tensor: Any, write: Write) -> None:
        """The tensor still has its old values."""

    def written(self, write: Write, sources: tuple[Value, ...]) -> None:
        """The write is done, and the history does not have the tensor's new `Value` yet."""

    def grad_fetched(self, tensor: Any, grad: Any) -> None:
        """The program evaluated `tensor.grad`."""

    def grad_assigned(self, tensor: Any, grad: Any) -> None:
        """The program ran `tensor.grad = grad`."""

    def grads_cleared(self, leaves: Sequence[Leaf]) -> None:
        """By an optimizer's `zero_grad`."""

    def clipping(self, clip: Clip) -> None:
        """One of PyTorch's clipping functions is about to run."""

    def grads_clipped(self, leaves: Sequence[Leaf]) -> None:
        """It has run."""

    def clipped_at(self, limit: float, norm: Any) -> None:
        """In any step: gradients with this norm were clipped. Without a norm, their values were."""

    def requires_grad_set(self, tensor: Any, op: Op, stack: Stack) -> None:
        """The program set the flag, perhaps to what it was."""

    def hook_registered(self) -> None:
        """A tensor was given a hook, or told to retain its gradient."""

    def close_pass_starting(self, run: Pass) -> None:
        """Its graph has been walked, and values may be read."""

    def routine_pass_starting(self, roots: Any) -> None:
        """In a light step. Emptying `Tier.routine` has `light_pass_starting` called after all."""

    def light_pass_starting(self, run: Pass) -> None:
        """In a light step. Left out once passes of that shape are routine."""

    def pass_ended(self, backward: Backward, roots: Any) -> None:
        """In any step, if the pass did not raise."""

    def stepping(self, update: Update) -> None:
        """In any step, before `applying`. In a light one, overrides are on."""

    def applying(self, optimizer: Any, update: Update) -> None:
        """The optimizer is about to use the gradients."""

    def weights_updated(self) -> None:
        """In any step: an optimizer has stepped, or the run ends and a hand-written update may have."""

    def stepped(self, update: Update) -> None:
        """In any step, after `weights_updated`."""

    def verdict_changed(self) -> None:
        """A finding was reported or withdrawn, so what the program did before is worth a close look again."""

    def step_ended(self) -> None: ...

    def window_ended(self) -> None:
        """Light steps follow."""

    def catch_up(self) -> None:
        """Light steps have passed."""

    def health_wanted(self) -> None:
        """In any step: the program asks for the samples so far."""

    def concluding(self) -> None:
        """In any step: the run or a notebook's cell is over."""

    def failing(self, error: BaseException, failure: Failure) -> None:
        """In any step. Add records to `failure.evidence`."""


class Sensors(Sensor):
    """Passes each call on to the sensors that override that method, in the order in which they were added."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._all: list[Sensor] = []
        # `called`, for each operation that some sensor watches.
        self.watchers: dict[str, Callable[..., None]] = {}

    @property
    def is_suspicious(self) -> bool:
        return any(sensor.is_suspicious for sensor in self._all)

    def add(self, sensor: Sensor) -> None:
        self._all.append(sensor)
        for name in sensor.watches:
            self.watchers[name] = self._sender([each.called for each in self._all if name in each.watches])
        for name, default in vars(Sensor).items():
            if inspect.isfunction(default) and getattr(type(sensor), name) is not default:
                handlers = [getattr(each, name) for each in self._all if getattr(type(each), name) is not default]
                setattr(self, name, self._sender(handlers))

    def _sender(self, handlers: list[Callable[..., None]]) -> Callable[..., None]:
        def send(*args: Any) -> None:
            nonlocal handlers
            for handler in handlers:
                try:
                    handler(*args)
                except Exception as fault:
                    # Named as a whole, so said once. Its other methods still run, and take its hooks off.
                    sensor = handler.__qualname__.partition(".")[0]
                    if self._guard.give_up(sensor, fault, handler.__module__):
                        handlers = [other for other in handlers if other is not handler]

        return send
