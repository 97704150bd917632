"""Decides whether the function mode may stay on inside a compiled call, to see what runs eagerly there.

Compiled code is guarded on the mode stack. That guard is swapped for one that overlooks our mode, which still steps out
while the compiler works and while a graph runs.
"""

import gc
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.nn import MultiheadAttention

from gradsan.probe import private, private_compiler
from gradsan.probe.hooks.mode import Mode
from gradsan.probe.python.patches import Patches


@dataclass(eq=False)
class GraphBreaks:
    patches: Patches
    _is_overlooked: bool = False
    _has_searched: bool = False
    _attention: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

    def install(self) -> None:
        # What was compiled before has the usual guard, and would be compiled again.
        if not private_compiler.has_compiled():
            self.patches.replace(*private_compiler.mode_stack_guard(_is_programs))
            for name in ("__init__", "__setstate__"):
                self.patches.intercept(MultiheadAttention, name, self._build_attention)
            self._is_overlooked = True

    def _build_attention(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self._attention.add(args[0])

    def can_be_watched(self) -> bool:
        """Not if an attention layer is in eval: the mode cannot be hidden here, and would turn its fast path off."""
        if not self._is_overlooked or any(map(_is_programs, private.mode_stack())):
            return False
        if not self._has_searched:
            kinds = MultiheadAttention, *MultiheadAttention.__subclasses__()
            self._has_searched = True
            self._attention.update(thing for thing in gc.get_referrers(*kinds) if type(thing) in kinds)
        return all(vars(layer).get("training") for layer in self._attention)


def _is_programs(mode: Any) -> bool:
    return not isinstance(mode, Mode)
