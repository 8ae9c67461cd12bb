"""mlx-lm's adapter_config.json, which has the arguments of its training run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common import limits
from ...common.spelling import option
from ...conversion.options import is_alpha
from ...conversion.reading import Reading
from ...conversion.source import CONFIG_FILE
from ...errors import LoraBridgeError

PARAMETERS = "lora_parameters"
_RESTORE = "Copy the config from the training run."


class MlxSettings(NamedTuple):
    """What the factors mean. `scale` is the multiplier itself, and no alpha."""

    rank: int
    scale: float
    is_dora: bool


def require_lora(config: Mapping[str, Any]) -> None:
    """Raise if the run trained something else."""
    kind = config.get("fine_tune_type")
    if kind == "full":
        advice = "mlx_lm.fuse makes a whole model of them."
        raise LoraBridgeError(f"{CONFIG_FILE} has the fine_tune_type 'full': these are weights, and no LoRA", advice)
    if kind not in (None, "lora", "dora"):
        raise LoraBridgeError(f"{CONFIG_FILE} has the fine_tune_type {kind!r}, but must have lora or dora", _RESTORE)


def read_settings(reading: Reading, config: Mapping[str, Any]) -> MlxSettings:
    """A missing scale is never taken to be mlx-lm's default."""
    parameters = config.get(PARAMETERS)
    if not isinstance(parameters, Mapping):
        raise LoraBridgeError(f"{CONFIG_FILE} has no {PARAMETERS}, which give the rank and the scale", _RESTORE)
    rank, scale = parameters.get("rank"), parameters.get("scale")
    if not isinstance(rank, int | float) or isinstance(rank, bool) or not 1 <= rank <= limits.RANK or rank % 1:
        problem = f"{CONFIG_FILE} has the rank {rank!r}, but must have a whole number from 1 to {limits.RANK}"
        raise LoraBridgeError(problem, _RESTORE)
    recorded = scale * rank if scale is not None and is_alpha(scale) else None
    alpha = reading.alpha(recorded, "the config's scale times its rank")
    if alpha is None:
        raise LoraBridgeError(
            f"{CONFIG_FILE} has the scale {scale!r}, but must have a number other than 0",
            f"{_RESTORE} Or pass the scale times the rank as {option('source_alpha')}.",
        )
    if parameters.get("alpha") is not None:
        reading.note(f"the alpha in {PARAMETERS} is ignored, as mlx-lm 0.32 ignores it: scale is the multiplier")
    is_dora = config.get("fine_tune_type") == "dora"
    return MlxSettings(int(rank), float(scale if scale and alpha == recorded else alpha / rank), is_dora)
