"""Adapters that are wrong for some consumer, each in one way."""

import re

import lora_bridge
from tests.support import case, packed_by_expert, renamed, save_adapter, without


def export(found, to, folder):
    """Convert, leaving out what the refusal says that the consumer cannot apply. Also returns the rest's update."""
    try:
        return lora_bridge.convert(found, folder, to=to, **found.hints), found.update
    except lora_bridge.LoraBridgeError as error:
        excluded = re.findall(r'exclude=\["(\S+)"\],', str(error))
        if not excluded:
            raise
    hints = found.hints | {"exclude": [*excluded, *found.hints.get("exclude", ())]}
    rest = without(found.update, "|".join(rf"(^|\.){re.escape(name)}(\.|$)" for name in excluded))
    return lora_bridge.convert(found, folder, to=to, **hints), rest


def outcome(load, expected):
    """What a loader did, given the update that the adapter means."""
    try:
        held = load()
    except (AssertionError, ValueError, RuntimeError, KeyError, NotImplementedError, AttributeError, OSError):
        return "refused"
    for name, delta in held.items():
        wanted = expected.get(name)
        if wanted is None or ((delta - wanted).abs() > 1e-5)[delta != 0].any():
            return "misread"
    whole = held.keys() == expected.keys() and all((held[n] - expected[n]).abs().max() <= 1e-5 for n in held)
    return "applied" if whole else "dropped"


def bend(name, to, change, fields, folder):
    """A fixture, or its export if `to` is given, with other tensors or fields. Also returns what it means."""
    found = case(name)
    tensors, config = found.tensors, found.config
    if to:
        done = lora_bridge.convert(found, to=to, model=found.base)
        tensors, config = done.tensors, without(done.config, "lora_bridge")
    return found, save_adapter(folder, change(tensors), config | fields, found.base)


def rename(old, new):
    return lambda tensors: renamed(tensors, old, new)


def drop(pattern):
    return lambda tensors: without(tensors, pattern)


BY_EXPERT = packed_by_expert, {"lora_B_layout": "grouped_by_expert"}
