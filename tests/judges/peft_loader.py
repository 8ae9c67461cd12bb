"""Real PEFT as the judge of an adapter folder."""

import copy
import warnings

import torch
from peft import PeftConfig, PeftModel, get_peft_model

from tests.judges import tiny_models


def load(base, folder, strict=True):
    """PEFT's model of `base` (a model, or what `tiny_models.build` takes) with the adapter in it."""
    model = copy.deepcopy(base) if isinstance(base, torch.nn.Module) else tiny_models.build(base)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not strict:
            return PeftModel.from_pretrained(model, str(folder)).eval()
        wrapped = get_peft_model(model, PeftConfig.from_pretrained(str(folder)))
        result = wrapped.load_adapter(str(folder), "default")
    assert not result.missing_keys, result.missing_keys
    assert not result.unexpected_keys, result.unexpected_keys
    assert not [w for w in caught if "keyword arguments" in str(w.message) or "did not match" in str(w.message)]
    return wrapped.eval()


def updates(base, folder, strict=True):
    """What PEFT's own merge adds to each parameter."""
    model = tiny_models.build(base)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    merged = load(model, folder, strict).merge_and_unload()
    return {name: parameter.detach() for name, parameter in merged.named_parameters() if parameter.any()}


def logits_with(base, update):
    model = tiny_models.build(base)
    with torch.no_grad():
        for name, delta in update.items():
            model.get_parameter(name).add_(delta)
    return tiny_models.logits(model)
