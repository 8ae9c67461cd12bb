"""What PEFT 0.22 refuses in an adapter_config.json that we can read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

_TASKS = (None, "SEQ_CLS", "SEQ_2_SEQ_LM", "CAUSAL_LM", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
_EXACT_INITS = ("eva", "orthogonal", "lora_ga", "nora", "loftq")
_INITS_IN_ANY_CASE = ("gaussian", "olora", "mica")
_INIT_PREFIXES = ("pissa", "corda", "astra")
_NOT_ON_PARAMETERS = ("lora_dropout", "fan_in_fan_out", "lora_bias", "use_dora")


def config_faults(config: Mapping[str, Any], adapts_parameters: bool) -> Iterator[tuple[str, str]]:
    """Each field that stops it, with the reason."""
    if config.get("peft_type") != "LORA":
        yield "peft_type", 'it must be "LORA"'
    if config.get("task_type") not in _TASKS:
        yield "task_type", "it knows no such task"
    if type(config.get("r")) is not int or any(type(r) is not int for r in (config.get("rank_pattern") or {}).values()):
        yield "r", "a rank must be written with no decimal point"
    for field in ("lora_alpha", "lora_dropout"):
        if type(config.get(field, 0)) not in (int, float, bool):
            yield field, "it must be a number"
    if type(config.get("lora_dropout")) in (int, float) and config["lora_dropout"] > 1:
        yield "lora_dropout", "it is a probability"
    if config.get("bias", "none") not in ("none", "all", "lora_only"):
        yield "bias", 'it must be "none", "all" or "lora_only"'
    init = config.get("init_lora_weights", True)
    if init and init is not True and not _is_known_init(init):
        yield "init_lora_weights", "it knows no such initialisation"
    if config.get("lora_bias") and init not in (True, False):
        yield "lora_bias", "it needs init_lora_weights to be true or false"
    if isinstance(config.get("target_parameters"), str):
        yield "target_parameters", "it must be a list"
    for field in ("layers_to_transform", "layers_pattern"):
        if isinstance(config.get("target_modules"), str) and config.get(field) is not None:
            yield field, "it cannot go with a target_modules that is one string"
    if config.get("layers_pattern") and config.get("layers_to_transform") is None:
        yield "layers_pattern", "it needs layers_to_transform"
    if adapts_parameters and str(init).lower() in ("nora", "mica"):
        yield "init_lora_weights", "it has no such initialisation for experts or routers"
    for field in _NOT_ON_PARAMETERS if adapts_parameters else ():
        if config.get(field):
            yield field, "it cannot go with adapters of experts or routers"


def _is_known_init(init: object) -> bool:
    if not isinstance(init, str):
        return False
    return init in _EXACT_INITS or init.lower() in _INITS_IN_ANY_CASE or init.startswith(_INIT_PREFIXES)
