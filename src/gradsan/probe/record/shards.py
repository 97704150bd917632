"""Makes each of FSDP2's parameters one leaf, and sees when its gradient is kept back.

`fully_shard` replaces a parameter by a sharded one, which the optimizer gets, and gathers a third for forward and
backward. The rules have to see the last two as one, with the past of the first.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from gradsan.history.events import Update
from gradsan.history.ranks import HeldBack, Resharded
from gradsan.history.values import Leaf, Stack
from gradsan.probe import private, private_distributed
from gradsan.probe.guard import Guard
from gradsan.probe.listener import Outlet
from gradsan.probe.python.patches import Patches
from gradsan.probe.record.taps import Taps
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors, gradient_of

_SWITCHES = ("set_requires_gradient_sync", "set_requires_all_reduce")


@dataclass(eq=False)
class Shards:
    guard: Guard
    outlet: Outlet
    patches: Patches
    stacks: Stacks
    taps: Taps
    tensors: Tensors
    # The call that last switched the reduction off, for each module.
    _off: weakref.WeakKeyDictionary[Any, Stack] = field(default_factory=weakref.WeakKeyDictionary)
    _held: list[Leaf] = field(default_factory=list)
    _is_installed: bool = False

    def install(self) -> None:
        if self._is_installed:
            return
        self._is_installed = True
        self.patches.when_imported(private_distributed.SHARDED_PARAMETERS, "FSDP's parameters", self._patch)
        self.patches.when_imported(private_distributed.SHARDED_MODULES, "FSDP's reductions", self._tap)

    def _tap(self, module: Any) -> None:
        self.taps.add([(module.FSDPModule, name) for name in _SWITCHES], self._switch)

    def _patch(self, module: Any) -> None:
        kind = private.require(module, "FSDPParam")
        self.patches.intercept(kind, private_distributed.SHARDING, self._shard)
        self.patches.intercept(kind, "to_unsharded", self._gather)

    def _shard(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self.guard.run(self._sharded, args[1], args[0].sharded_param)

    def _sharded(self, whole: Any, sharded: Any) -> None:
        old, stack = self.tensors.leaf_of(whole), self.stacks.here()
        new = self.tensors.value_of(sharded, stack).leaf = self.tensors.leaf_of(sharded, stack)
        new.made_at, new.made_clock = old.made_at or stack, old.made_clock
        new.is_given, new.frozen_by, new.cast_by = old.is_given, old.frozen_by, old.cast_by
        self.outlet.emit(Resharded(old, new, stack))

    def _gather(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self.guard.run(self._gathered, args[0])

    def _gathered(self, sharding: Any) -> None:
        if (gathered := private_distributed.gathered_parameter(sharding)) is not None:
            self.tensors.stand_in(gathered, self.tensors.leaf_of(sharding.sharded_param))
            # FSDP copies the flag from the sharded parameter, in hooks that may run unwatched.
            self.tensors.value_of(gathered, ()).tracked = gathered.requires_grad

    def _switch(self, name: str, stack: Stack, args: Any, kwargs: Any) -> None:
        if args[1] if len(args) > 1 else kwargs.get(name.removeprefix("set_"), True):
            self._off.pop(args[0], None)
            if self._held:
                self.outlet.emit(HeldBack((), (), stack))
        else:
            self._off[args[0]] = stack

    def applying(self, update: Update) -> None:
        if any(gradient_of(leaf) is not None for leaf in self._held):
            self.outlet.emit(HeldBack((), (), update.stack))
        for module, stack in list(self._off.items()):
            own = set(map(self.tensors.known_leaf, module.parameters()))
            fed = (leaf for leaf in update.optimizer.leaves if leaf in own and leaf.grad_clock)
            if held := [leaf for leaf in fed if gradient_of(leaf) is None]:
                self._held = held
                self.outlet.emit(HeldBack(held, stack, update.stack))
