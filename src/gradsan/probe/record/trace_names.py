"""The names and places that a trace gives to modules and parameters."""

import inspect
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from zlib import crc32

import torch

from gradsan.findings.model import Place
from gradsan.history.values import Leaf, Stack
from gradsan.probe import private
from gradsan.probe.python.patches import Patches
from gradsan.probe.record.roster import assigned_name
from gradsan.probe.state.names import Names
from gradsan.probe.state.stacks import Stacks
from gradsan.probe.state.tensors import Tensors
from gradsan.source.syntax import definition_of, innermost

# Finding a name takes a look at all modules, and some programs build a layer in each forward.
_MOST_SCANS = 64


@dataclass(eq=False)
class TraceNames:
    patches: Patches
    stacks: Stacks
    tensors: Tensors
    places: dict[str, Place] = field(default_factory=dict)
    _keys: dict[object, str] = field(default_factory=dict)
    # By id: the module, its name, and where it was made.
    _modules: dict[int, tuple[weakref.ref[Any], str, str]] = field(default_factory=dict)
    _leaves: weakref.WeakKeyDictionary[Leaf, str] = field(default_factory=weakref.WeakKeyDictionary)
    _scans: int = 0
    # All modules, by id.
    _built: weakref.WeakValueDictionary[int, Any] = field(default_factory=weakref.WeakValueDictionary)

    def __post_init__(self) -> None:
        # The names that findings share would keep what they learn this early.
        self._names = Names(
            self.stacks, self.tensors, lambda: [m for ref in self._built.valuerefs() if (m := ref()) is not None]
        )

    def install(self) -> None:
        """A scan of the heap for the modules would take as long as two steps of a small transformer."""

        def build(original: Any, args: Any, kwargs: Any) -> None:
            original(*args, **kwargs)
            self._built[id(args[0])] = args[0]

        for name in ("__init__", "__setstate__"):
            self.patches.intercept(torch.nn.Module, name, build, is_known_to_compiler=True)

    def place(self, stack: Stack) -> str:
        """A key of `places`."""
        if stack and stack[0] not in self._keys:
            self._keys[stack[0]] = self._key(innermost(stack).place)
        return self._keys[stack[0]] if stack else ""

    def _key(self, place: Place) -> str:
        """The same in each process."""
        key = f"{crc32(ascii(place).encode()):x}"
        self.places[key] = place
        return key

    def of_module(self, module: Any, outer: str | None) -> tuple[str, str]:
        """Its name, and where it was made."""
        known = self._modules.get(id(module))
        if known is None or known[0]() is not module:
            self._built[id(module)] = module
            first = next(iter(parameters_of(module)), None)
            path = self._names.of_module(weakref.ref(module), may_scan=False)
            if path is None and first is not None and self._may_scan():
                path = self._names.of_module(weakref.ref(module))
            name = _plain(path) if path else f"{outer}.{type(module).__name__}" if outer else type(module).__name__
            known = self._modules[id(module)] = (
                weakref.ref(module),
                name,
                self._making(private.unwrapped(module), first),
            )
        return known[1:]

    def _may_scan(self) -> bool:
        self._scans += 1
        return self._scans <= _MOST_SCANS or self._scans.bit_count() == 1

    def _making(self, module: Any, parameter: Any) -> str:
        forward = inspect.getattr_static(type(module), "forward", None)
        forward = inspect.unwrap(forward) if inspect.isfunction(forward) else None
        if inspect.isfunction(forward) and str(forward.__module__).partition(".")[0] != "torch":
            return self._key(definition_of(forward.__code__).place)
        return "" if parameter is None else self.place(self.tensors.leaf_of(parameter).made_at)

    def of_leaves(self, leaves: Sequence[Leaf], taken: Container[str]) -> list[str]:
        """A parameter that is made anew goes on under the same name, unless that is `taken` in this step."""
        new = [leaf for leaf in leaves if leaf not in self._leaves]
        found = self._names.of_leaves(new, may_scan=False) if new else {}
        if any(leaf.is_parameter and leaf not in found for leaf in new) and self._may_scan():
            found = self._names.of_leaves(new)
        names: dict[str, None] = {}
        for leaf in leaves:
            name = self._leaves.get(leaf)
            if name is None or name in taken or name in names:
                root, dot, rest = (name or _plain(found.get(leaf) or assigned_name(leaf))).partition(".")
                choices = (root + f" #{turn}" * (turn > 1) + dot + rest for turn in count(1))
                name = self._leaves[leaf] = next(each for each in choices if each not in taken and each not in names)
            names[name] = None
        return list(names)


def _plain(path: str) -> str:
    """`module` is what DDP and DataParallel call the model inside."""
    root, *rest = private.without_wrappers(path).split(".")
    return ".".join([root, *(part for part in rest if part != "module")])


def parameters_of(module: Any) -> list[Any]:
    """Without calling any method that the program may have overridden."""
    found: dict[int, Any] = {}
    pending, seen = [module], set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            found |= {id(p): p for _, p in vars(each).get(private.PARAMETERS, {}).items() if p is not None}
            pending += reversed([child for _, child in vars(each).get(private.MODULES, {}).items()])
    return list(found.values())
