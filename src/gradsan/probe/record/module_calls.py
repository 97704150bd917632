"""Shows a sensor each call of a module that runs outside compiled code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gradsan.probe import private
from gradsan.probe.guard import Guard
from gradsan.probe.python.patches import Patches

# Called first, with the module and the arguments. What it returns is called with the result, or with None.
Observer = Callable[[Any, Any, Any], Callable[[Any], None] | None]


@dataclass(eq=False)
class ModuleCalls:
    guard: Guard
    patches: Patches
    is_wanted: bool = True

    def install(self, observer: Observer) -> None:
        """PyTorch's global forward hooks would not do: the compiler traces them, and warns of them."""

        def begin(args: Any, kwargs: Any) -> Callable[[Any], None] | None:
            # A call inside backward is a checkpoint's second run.
            if private.current_node() is not None or private.is_replica(args[0]):
                return None
            return observer(args[0], args[1:], kwargs)

        def call(original: Any, args: Any, kwargs: Any) -> Any:
            is_seen = self.is_wanted and not self.patches.are_originals_shown
            ending, result = self.guard.run(begin, args, kwargs) if is_seen else None, None
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                if ending is not None:
                    self.guard.run(ending, result)

        self.patches.intercept(torch.nn.Module, "__call__", call, is_known_to_compiler=True)
