"""The operations that act differently in training, and where their arguments say so."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradsan.torchfacts.operators import name_set

DROPOUT, BATCH_NORM = "dropout", "batch norm"
_DROPOUTS = name_set("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
RECURRENT = name_set("lstm gru rnn_tanh rnn_relu")
_ATTENTION, _MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"
MODAL = _DROPOUTS | RECURRENT | {"batch_norm", _ATTENTION, _MULTI_HEAD}


def mode_of(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, bool, bool] | None:
    """The kind of a call, whether it is on, and whether it shows that it could be. None if no mode changes it."""

    def argument(position: int, keyword: str, default: Any = None) -> Any:
        return args[position] if position < len(args) else kwargs.get(keyword, default)

    if name == "batch_norm":
        # Only the form in `torch.nn.functional` names its mode.
        is_modal = "training" in kwargs and argument(1, "running_mean") is not None
        return (BATCH_NORM, kwargs["training"] is True, True) if is_modal else None
    if name == _ATTENTION:
        has_rate = _is_rate(argument(4, "dropout_p"))
        return DROPOUT, has_rate, has_rate
    if name in RECURRENT:
        # A packed sequence is two arguments.
        at = 4 if isinstance(argument(3, ""), bool) else 5
        rate, is_on = argument(at + 1, "") if argument(at, "") != 1 else 0, argument(at + 2, "")
    elif name == _MULTI_HEAD:
        rate, is_on = argument(10, "dropout_p"), kwargs.get("training")
    else:
        rate, is_on = argument(1, "p"), argument(2, "training", kwargs.get("train"))
    return (DROPOUT, is_on is True, True) if _is_rate(rate) else None


def _is_rate(rate: object) -> bool:
    return isinstance(rate, int | float) and rate > 0
