"""The weight initialisation of DCGAN."""

from torch import nn

from gradsan.recipes.running_batch_norm import RunningBatchNorm

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, RunningBatchNorm)
_LAZY_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)


def dcgan_init(module: nn.Module) -> None:
    """Initialise one layer: use it as `model.apply(dcgan_init)`.

    Convolutions get weights from N(0, 0.02²). Batch norms get a gain from N(1, 0.02²) and a shift of 0.
    Every other parameter is left alone.
    """
    if not isinstance(module, nn.Module):
        raise ValueError(f"expected a module, as in model.apply(dcgan_init), got {type(module).__name__}")
    # nn.init writes under no_grad. Unlike a write through `.data`, autograd can still detect a misplaced one.
    if isinstance(module, _CONVOLUTIONS):
        nn.init.normal_(_stored_weight(module), 0.0, 0.02)
    elif isinstance(module, _NORMS + _LAZY_NORMS) and module.weight is not None:
        nn.init.normal_(_stored_weight(module), 1.0, 0.02)
        if isinstance(module.bias, nn.Parameter):
            nn.init.zeros_(module.bias)


def _stored_weight(module: nn.Module) -> nn.Parameter:
    weight, name = module.weight, type(module).__name__
    if not isinstance(weight, nn.Parameter):
        # A write to a computed weight would be lost silently at the next forward.
        raise ValueError(
            f"{name} computes its weight from other parameters: "
            "apply dcgan_init before spectral_norm, weight_norm or pruning"
        )
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"{name} has no weights yet: run the model once before dcgan_init")
    return weight
