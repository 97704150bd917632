"""Replaces attributes of PyTorch for as long as a watcher runs."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ClassMethodDescriptorType, ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from gradsan.probe import private
from gradsan.probe.guard import Guard
from gradsan.probe.python.tracebacks import drop_own_frames

# Called with the original function and its arguments, in the original's stead.
Interceptor = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
ABSENT = object()


def exchange(owner: Any, name: str, old: Any, new: Any) -> None:
    """Set an attribute to `new`, unless someone else has replaced `old` meanwhile. Either may be `ABSENT`."""
    exchange_all([(owner, name, old, new)])


def exchange_all(swaps: Iterable[tuple[Any, str, Any, Any]]) -> None:
    """`exchange` for many attributes. Each compiled call of a light step has hundreds go out and come back."""
    last = held = None
    for owner, name, old, new in swaps:
        if held is None or owner is not last:
            last, held = owner, vars(owner)
        if held.get(name, ABSENT) is not old:
            continue
        if new is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, new)


class Patches:
    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._undos: list[Callable[[], None]] = []
        self.is_active = True
        # By owner and name: ours, and what was there before.
        self.replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}
        # The compiler knows PyTorch's functions by identity: owner, name, original and wrapper of each.
        self._functions: list[tuple[Any, str, Any, Any]] = []
        # How many compiled calls are running.
        self._shown = 0
        self._is_compiler_told = False

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undos.append(action)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        before = vars(owner).get(name, ABSENT)
        setattr(owner, name, replacement)
        self.replaced[owner, name] = replacement, before
        # If someone wrapped ours meanwhile, it has to stay. It is inert by then.
        self._undos.append(lambda: exchange(owner, name, replacement, before))

    def intercept(
        self, owner: Any, name: str, interceptor: Interceptor, *, is_known_to_compiler: bool | None = None
    ) -> None:
        """Route calls of a function or method through `interceptor`, unseen in tracebacks and by compilers.

        The compiler knows all of PyTorch's functions by identity, and some of its methods.
        """
        stored = vars(owner).get(name) or private.require(owner, name)
        if isinstance(stored, ClassMethodDescriptorType):  # `Function.apply` is written in C++ from 2.14
            stored = classmethod(stored)
        binder = type(stored) if isinstance(stored, classmethod | staticmethod) else None
        original = stored.__func__ if binder else stored

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(*args, **kwargs)
            try:
                return interceptor(original, args, kwargs) if self.is_active else original(*args, **kwargs)
            except BaseException as error:
                drop_own_frames(error)
                raise

        if isinstance(owner, ModuleType):
            # Pickle finds a function by these names.
            wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
            private.register_script_builtin(wrapper, original)
            is_known_to_compiler = is_known_to_compiler is not False and name != private.ENGINE_ENTRY
        if is_known_to_compiler:
            self._functions.append((owner, name, original, wrapper))
        private.keep_from_compiler(wrapper, callees_too=False)
        private.keep_from_compiler(interceptor, callees_too=False)
        self.replace(owner, name, binder(wrapper) if binder else wrapper)

    @property
    def are_originals_shown(self) -> bool:
        return self._shown > 0

    def show_originals(self, is_shown: bool) -> None:
        """Take the wrappers of functions out while compiled code runs, or put them back."""
        self._shown += 1 if is_shown else -1
        for owner, name, original, wrapper in self._functions if self.is_active and self._shown == is_shown else ():
            exchange(owner, name, *((wrapper, original) if is_shown else (original, wrapper)))
        if is_shown and not self._is_compiler_told:
            self._is_compiler_told = True
            private.forget_compiler_tables()

    def when_imported(self, name: str, part: str, action: Callable[[Any], None]) -> None:
        """Run `action` on a module once the program imports it. Importing it ourselves would cost seconds."""
        if name in sys.modules:
            self._guard.install(part, action, sys.modules[name])
            return
        install = partial(self._guard.install, part, action)
        finder = _ImportWatch(name, lambda module: install(module) if self.is_active else None)
        sys.meta_path.insert(0, finder)
        self._undos.append(finder.retire)

    def undo(self) -> None:
        self.is_active = False
        while self._undos:
            self._undos.pop()()
        private.forget_compiler_tables()


class _ImportWatch(MetaPathFinder, Loader):
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action
        self._loader: Any = None

    def retire(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self.retire()
        self._action(module)
