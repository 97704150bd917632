"""Follows whether dropout and batch norm are on, and which call of `eval()` switched them off."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from gradsan.history.events import Update
from gradsan.history.log import History, drop_dead
from gradsan.history.tracing import ancestors
from gradsan.history.update_evidence import ModeIgnored, Switch, TrainedInEval
from gradsan.history.values import Backward, Leaf, Stack, Value
from gradsan.probe.graph.walk import Pass
from gradsan.probe.listener import Outlet
from gradsan.probe.record.taps import Taps
from gradsan.probe.sensor import Sensor
from gradsan.probe.state.modules import RunningModules
from gradsan.probe.state.tensors import Tensors
from gradsan.probe.state.tier import Tier
from gradsan.torchfacts.modes import BATCH_NORM, MODAL, mode_of

_MOST_USES, _MOST_LAYERS = 4096, 20_000


@dataclass(eq=False, slots=True)
class _Layer:
    """A module that has called one of the operations."""

    live: weakref.ref[Any]
    # The calls of backward that have trained it while it was on, each with whether its result had a graph.
    trained_by: set[tuple[Stack, bool]] = field(default_factory=set)
    # The `eval()` that it is off for. None if it is on, or off on purpose.
    switch: Switch | None = None
    has_been_off: bool = False
    is_noted: bool = False


@dataclass(eq=False, slots=True)
class _Use:
    layer: _Layer
    call: Value
    kind: str
    is_on: bool
    switch: Switch | None
    # The outermost module of the forward pass.
    model: weakref.ref[Any]


@dataclass(eq=False)
class LayerModes(Sensor):
    subject = "training and eval mode"
    watches = MODAL
    history: History
    modules: RunningModules
    outlet: Outlet
    taps: Taps
    tensors: Tensors
    tier: Tier
    _layers: dict[int, _Layer] = field(default_factory=dict)
    # The calls with grad on since the last pass.
    _uses: list[_Use] = field(default_factory=list)
    # Where the evaluation after a switch ran. By its line too, for the switches of light steps.
    _evaluated: dict[Switch, Stack] = field(default_factory=dict)
    _evaluating: dict[Stack, Stack] = field(default_factory=dict)
    # The modules on which the program has called `train()`, and the switches that have undone that.
    _told: dict[int, weakref.ref[Any]] = field(default_factory=dict)
    _overruling: set[Stack] = field(default_factory=set)
    # The last switch, if a light step made it and no step has followed.
    _unseen: Switch | None = None

    def install(self) -> None:
        self.taps.add([(torch.nn.Module, "train")], self._observe)

    def _observe(self, method: str, stack: Stack, args: Any, kwargs: Any) -> None:
        root, is_on = args[0], args[1] if len(args) > 1 else kwargs.get("mode", True)
        if is_on:
            if id(root) not in self._told:
                drop_dead(self._told, lambda module: module())
            self._told[id(root)] = weakref.ref(root)
            return
        modules = list(torch.nn.Module.modules(root))
        switch = Switch(stack, weakref.ref(root), self.history.step, all(module.training for module in modules))
        for module in modules:
            layer = self._layer(module)
            # Switching off a single layer, or one that is off on purpose, is a choice.
            is_choice = len(modules) == 1 or not (module.training or layer.switch)
            if layer.switch and not module.training and not switch.is_whole and module is root:
                switch = replace(switch, is_whole=layer.switch.is_whole)
            layer.switch, layer.has_been_off = None if is_choice else switch, True
        if root.training and (told := self._told.pop(id(root), None)) and told() is root:
            self._overruling.add(stack)
        self._evaluated = {each: at for each, at in self._evaluated.items() if each.module() not in (None, root)}
        if not self.tier.is_close and stack in self._evaluating:
            self._evaluated[switch], self._unseen = self._evaluating[stack], switch

    def _layer(self, module: Any) -> _Layer:
        layer = self._layers.get(id(module))
        if layer is None or layer.live() is not module:
            if len(self._layers) % _MOST_LAYERS == _MOST_LAYERS - 1:
                drop_dead(self._layers, lambda each: each.live())
            layer = self._layers[id(module)] = _Layer(weakref.ref(module))
        return layer

    def stepped(self, update: Update) -> None:
        if self._unseen is not None:
            module, self._unseen = self._unseen.module(), None
            if module is not None and not module.training:
                self.outlet.look_closer(is_new_signature=True)

    def called(self, name: str, value: Value, args: Any, kwargs: Any) -> None:
        mode = mode_of(name, args, kwargs)
        if mode is None or not (modules := self.modules.now()):
            return
        kind, is_on, is_certain = mode
        layer = self._layer(modules[0])
        if not (is_certain or layer.trained_by):
            return
        if is_on or modules[0].training:
            layer.switch = None
        if is_on and not layer.is_noted:
            self._check_on(layer, value, kind, modules, kwargs.get("weight"))
        use = _Use(layer, value, kind, is_on, layer.switch, weakref.ref(modules[-1]))
        if not torch.is_grad_enabled():
            self._evaluate(use)
        elif len(self._uses) < _MOST_USES:
            self._uses.append(use)

    def _check_on(self, layer: _Layer, call: Value, kind: str, modules: list[Any], weight: Any) -> None:
        module, parent = modules[0], modules[min(1, len(modules) - 1)]
        leaf = self.tensors.known_leaf(weight) if kind == BATCH_NORM and weight is not None else None
        # A layer that is built in `forward`, or kept in a plain list, never hears of `eval()`.
        is_stray = not parent.training and not any(module is each for each in torch.nn.Module.modules(parent))
        if kind != BATCH_NORM and (not module.training or is_stray):
            record = ModeIgnored("in eval", call, kind, weakref.ref(parent if is_stray else module))
        elif leaf is not None and leaf.frozen_by and not call.tracked:
            record = ModeIgnored("frozen", call, kind, layer.live, leaf)
        elif layer.trained_by and not (layer.has_been_off or torch.is_grad_enabled()):
            record = ModeIgnored("never switched", call, kind, weakref.ref(modules[-1]))
        else:
            return
        layer.is_noted = True
        self.outlet.emit(record)

    def _evaluate(self, use: _Use) -> None:
        switch = use.switch
        if switch is None or switch in self._evaluated or (root := switch.module()) is None:
            return
        # If only a part of the model that runs was switched off, that was not done for this pass.
        own, model = set(map(id, torch.nn.Module.parameters(root))), use.model()
        if model is not None and own.issuperset(map(id, torch.nn.Module.parameters(model))):
            self._evaluated[switch] = self._evaluating[switch.stack] = use.call.stack

    def close_pass_starting(self, run: Pass) -> None:
        backward = run.backward
        if not self._uses or backward.outer is not None or not backward.accumulates:
            return
        uses, self._uses = self._uses, []
        behind = set(ancestors(backward.roots)) if any(use.switch for use in uses) else set()
        stuck: dict[Switch, list[_Use]] = {}
        left: dict[Switch, _Use] = {}
        for use in uses:
            if use.is_on:
                use.layer.trained_by.add((backward.stack[:1], use.call.tracked))
            elif use.switch is None or use.switch is not use.layer.switch:
                continue
            elif use.call not in behind:
                self._evaluate(use)
            elif use.switch in self._evaluated:
                stuck.setdefault(use.switch, []).append(use)
            elif self.tier.close_since <= use.switch.step:
                left.setdefault(use.switch, use)
                use.layer.switch = None
        for switch, use in left.items():
            if use.call.tracked and _reached(switch, backward):
                self.outlet.emit(ModeIgnored("left off", use.call, use.kind, switch.module, switched_at=switch.stack))
        for switch, found in stuck.items():
            self._report(switch, found, backward)

    def _report(self, switch: Switch, uses: list[_Use], backward: Backward) -> None:
        if not (leaves := _reached(switch, backward)):
            return
        was_on = any((backward.stack[:1], use.call.tracked) in use.layer.trained_by for use in uses)
        was_on |= switch.stack in self._overruling and not any(use.layer.trained_by for use in uses)
        kinds = sorted({use.kind for use in uses}, reverse=True)
        self.outlet.emit(TrainedInEval(switch, self._evaluated[switch], uses[0].call, kinds, backward, leaves, was_on))

    def window_ended(self) -> None:
        self._uses = []


def _reached(switch: Switch, backward: Backward) -> list[Leaf]:
    """The parameters of the switched module that the pass gives gradients to."""
    root = switch.module()
    own = set() if root is None else set(map(id, torch.nn.Module.parameters(root)))
    return [leaf for leaf in backward.reached if id(leaf.tensor()) in own]
