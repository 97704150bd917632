"""Runs the page's layout script without a browser."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gradsan.render.templates import asset

SCRIPTS = ("dagre.min.js", "graph-layout.js")
# The one thing that dagre takes from a browser. It copies only arrays of strings with it.
_BROWSER = "const structuredClone = (value) => JSON.parse(JSON.stringify(value));"
_STACK_BYTES = 64 * 2**20


def lay_out(boxes: list[dict[str, object]], edges: list[dict[str, object]]) -> dict[str, Any]:
    """See `layOutGraph` in graph-layout.js. dagre recurses deeply, so it gets a thread with a large stack."""
    with ThreadPoolExecutor(1) as pool:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            done = pool.submit(_run, json.dumps({"boxes": boxes, "frames": [], "edges": edges}))
        finally:
            threading.stack_size(usual)
    layout: dict[str, Any] = json.loads(done.result())
    return layout


def _run(scene: str) -> str:
    # `quickjs.Context` is the same class, but importing that package leaves a thread in the user's process.
    from _quickjs import Context

    context = Context()
    context.set_max_stack_size(_STACK_BYTES // 2)
    context.eval("\n".join([_BROWSER, *map(asset, SCRIPTS)]))
    return str(context.eval("(scene) => JSON.stringify(layOutGraph(JSON.parse(scene)))")(scene))
