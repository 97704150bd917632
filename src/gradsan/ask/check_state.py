"""Keeps the many calls of a check from changing the program, or being taken for part of it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from gradsan.probe.state.threads import Threads
from gradsan.session.watcher import active_monitor


@contextmanager
def unwatched() -> Iterator[None]:
    """Hide the block from a running watch, and let autograd record in it."""
    with ExitStack() as stack:
        if monitor := active_monitor():
            stack.enter_context(monitor.probe.part(Threads).checking())
            monitor.probe.modes.current.pause()
            stack.callback(monitor.probe.modes.current.resume)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        # So that backward runs in the thread whose mode is paused.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


class ModuleStates:
    """Puts back the buffers and attributes of each module that is called, even from inside a closure."""

    def __init__(self) -> None:
        self._restorers: dict[int, Callable[[], None]] = {}
        self._thread = threading.get_ident()

    @contextmanager
    def kept(self) -> Iterator[None]:
        hook = nn.modules.module.register_module_forward_pre_hook(lambda module, _: self.remember(module))
        try:
            yield
        finally:
            hook.remove()
            self.restore()

    def remember(self, root: nn.Module) -> None:
        if id(root) in self._restorers or threading.get_ident() != self._thread:
            return
        for module in root.modules():
            if id(module) not in self._restorers:
                self._restorers[id(module)] = _restorer(module)

    def restore(self) -> None:
        for restore in self._restorers.values():
            restore()


def _restorer(module: nn.Module) -> Callable[[], None]:
    if any(map(nn.parameter.is_lazy, (*module.parameters(False), *module.buffers(False)))):
        raise ValueError(f"`{type(module).__name__}` is not initialised yet: call it once before checking it")
    attributes = dict(vars(module))
    buffers = [(name, buffer, buffer.detach().clone()) for name, buffer in module.named_buffers(recurse=False)]

    def restore() -> None:
        for name in vars(module).keys() - attributes.keys():
            del vars(module)[name]
        vars(module).update(attributes)
        for name, buffer, values in buffers:
            if getattr(module, name, None) is not buffer:
                setattr(module, name, buffer)
            if buffer.layout == torch.strided and buffer.shape == values.shape and not torch.equal(buffer, values):
                # Through `.data`, so that a graph which saved the buffer stays valid.
                buffer.data.copy_(values)

    return restore
