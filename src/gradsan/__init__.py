"""A sanitizer for PyTorch's autograd. Importing it does not import torch.

PYTEST_DONT_REWRITE: pytest would otherwise warn when this package, a plugin, is imported before it starts.
"""

from gradsan._version import __version__

# Not from `typing`: under `python -m gradsan`, a file of the user's could shadow that module.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from torch import Tensor

    from gradsan.api import Watch
    from gradsan.ask.check_result import CheckResult
    from gradsan.ask.graph import Graph
    from gradsan.ask.why import Answer

__all__ = ["__version__", "check", "enable", "graph", "watch", "why"]


def watch() -> "Watch":
    """Watch a block: `with gradsan.watch() as watcher:`, then read `watcher.findings` and `watcher.health`.

    An error that autograd raises inside the block carries its explanation as a note.
    """
    import torch  # noqa: F401  Under `gradsan run`, this import loads the watcher.

    from gradsan import api

    return api.watch()


def enable() -> "Watch":
    """Watch the rest of this process, as `watch` does a block, and print silent faults to stderr.

    Calling it again changes nothing.
    """
    import torch  # noqa: F401  Under `gradsan run`, this import loads the watcher.

    from gradsan import api

    return api.enable()


def check(
    function: "Any", /, *inputs: "Any", order: int = 1, tolerance: float | None = None, **keywords: "Any"
) -> "CheckResult":
    """Test the gradients of a function or module against finite differences, and say what is wrong with them.

    `keywords` go to the function. `order=2` also tests second derivatives.
    """
    from gradsan.ask.check import check

    return check(function, *inputs, order=order, tolerance=tolerance, **keywords)


def why(loss: "Tensor", tensor: "Tensor") -> "Answer":
    """Tell how the gradient of `loss` reaches `tensor`, or where it is cut."""
    from gradsan.ask.why import why

    return why(loss, tensor)


def graph(tensor: "Tensor") -> "Graph":
    """The graph behind a tensor. It shows inline in a notebook, and `.save()` writes HTML, SVG or DOT."""
    from gradsan.ask.graph import graph

    return graph(tensor)


def load_ipython_extension(shell: "Any") -> None:
    """Called by `%load_ext gradsan`."""
    from gradsan.integrations.ipython import load

    load(shell)


def unload_ipython_extension(shell: "Any") -> None:
    from gradsan.integrations.ipython import unload

    unload(shell)
