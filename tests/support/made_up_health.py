"""The health of a run that never took place."""

from gradsan.findings.health_log import HealthLog, Label, Sample, pack, stride_at

USUAL = {"gradient_norm": 1.0, "weight_norm": 10.0, "update": 1e-3, "zeros": 0.0, "lost": 0.0}


def made_up(parameters, steps=100, *, loss=lambda step: 1 / (1 + step)):
    """Each parameter's name comes with its `state` and measures, as constants or as functions of the step."""
    log, step = HealthLog(), 0
    labels = [Label(at, name, "float32[100]", 100, "SGD") for at, name in enumerate(parameters)]
    while step < steps:
        rows = []
        for at, given in enumerate(parameters.values()):
            now = {name: each(step) if callable(each) else each for name, each in (USUAL | given).items()}
            state = now.pop("state", "trained")
            rows.append((at, state, now.values() if state == "trained" else [None] * len(now)))
        log.add(Sample(step, "SGD", labels, pack(rows), loss(step), {"SGD": 0.1}))
        step += stride_at(step)
    return log.health()


def layers(pattern, count, **given):
    """A weight and a bias for each number."""
    return {f"{pattern.format(at)}.{name}": given for at in range(count) for name in ("weight", "bias")}


def transformer(blocks):
    parts = ("norm1", "attn.q", "attn.k", "attn.v", "attn.out", "norm2", "mlp.up", "mlp.down")
    inner = {
        f"net.blocks.{at}.{part}.{name}": {} for at in range(blocks) for part in parts for name in ("weight", "bias")
    }
    return {"net.embed.weight": {"zeros": 0.99}, **inner, **layers("net.head", 1)}


def vanishing():
    return {f"net.{2 * at}.weight": {"gradient_norm": 7.0 ** (at - 20)} for at in range(21)}


def lora(blocks=6):
    frozen = {name: {"state": "frozen"} for name in transformer(blocks)}
    return frozen | {f"net.blocks.{at}.attn.q.lora_{half}.weight": {} for at in range(blocks) for half in "AB"}
