"""Follows DistributedDataParallel, whose errors name parameters only by number."""

import weakref
from typing import TYPE_CHECKING, Any

import torch

from gradsan.history.failures import Failure
from gradsan.history.stacks import Stack
from gradsan.probe import private

if TYPE_CHECKING:
    from gradsan.probe.core import Probe


class Replicas:
    def __init__(self, probe: "Probe") -> None:
        self._probe = probe
        self._built: weakref.WeakKeyDictionary[Any, Stack] = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[Any] | None = None

    def install(self) -> None:
        wrapper = torch.nn.parallel.DistributedDataParallel
        private.require(wrapper, private.REPLICA_ENTRY)
        self._probe.patches.intercept(wrapper, "__init__", self._build)
        self._probe.patches.intercept(wrapper, private.REPLICA_ENTRY, self._enter)

    def _build(self, original: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        self._built[args[0]] = self._probe.guarded(self._probe.stacks.here) or ()

    def _enter(self, original: Any, args: Any, kwargs: Any) -> Any:
        self._latest = weakref.ref(args[0])
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            self._probe.guarded(self._probe.failures.elsewhere, error)
            raise

    def add_evidence(self, failure: Failure) -> None:
        model = self._latest and self._latest()
        if model is not None:
            failure.replicated = [self._probe.tensors.leaf_of(p) for p in private.replicated_parameters(model)]
            failure.replicated_at = self._built.get(model, ())
