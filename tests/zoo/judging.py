"""One model type, from a tiny base and an adapter that real PEFT saves on it, to PEFT's own merge."""

import contextlib
import copy
import re
import warnings
from dataclasses import dataclass, field

import peft
import pytest
import torch
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
from peft.utils import transformers_weight_conversion as conversion
from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as DEFAULT_TARGETS
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.pairs.model_types import PeftFacts, peft_facts
from tests.judges import peft_loader
from tests.judges.tiny_models import seeded
from tests.support import WEIGHTS, assert_identical
from tests.zoo.shrinking import instantiate, tiny_config


class CannotRun(Exception):
    """The type cannot be shrunk, or transformers or PEFT fails on it. None of the package's code has been called."""


@dataclass
class Trained:
    """A base and an adapter on disk, the base as a model, and the weights that PEFT's merge gives it."""

    base: object
    adapter: object
    model: nn.Module
    merged: dict


@dataclass
class Result:
    """`facts` are as in PEFT's record. `refusals` has our message for each operation that we refused."""

    facts: dict
    refusals: dict = field(default_factory=dict)


def build(fields):
    model = instantiate(fields).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 and parameter.is_floating_point():
                parameter.copy_(seeded(name, parameter.shape) * max(parameter.shape[-1], 24) ** -0.5)
    return model


def load(model, folder):
    """transformers' own reading of a checkpoint of that model."""
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True, experts_implementation="eager")
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return loaded


def is_refused_by_peft(model, leaf):
    try:
        _check_lora_target_modules_mamba(peft.LoraConfig(), model, leaf)
    except ValueError:
        return True
    return False


def targets_of(model):
    """The names of its linear layers and of its fused experts. A weight that is tied cannot be merged by PEFT."""
    uses = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]
    modules, parameters = [], []
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and module.weight.numel() and uses.count(id(module.weight)) == 1:
            modules += [] if is_refused_by_peft(model, name.rpartition(".")[2]) else [name]
        elif "expert" in f"{name}{type(module).__name__}".lower():
            own = module.named_parameters(recurse=False)
            parameters += [f"{name}.{leaf}" for leaf, stack in own if stack.ndim == 3 and uses.count(id(stack)) == 1]
    return modules, parameters


def train(fields, folder, targets=targets_of, **settings):
    """The factors are random, and not trained: the update is what matters."""
    model = build(fields)
    model.save_pretrained(folder / "base")
    model = load(model, folder / "base")
    modules, parameters = targets(model)
    config = peft.LoraConfig(
        **{"r": 2, "lora_alpha": 5, "init_lora_weights": False} | settings,
        target_modules=modules,
        target_parameters=parameters or None,
    )
    torch.manual_seed(0)
    adapted = peft.get_peft_model(copy.deepcopy(model), config)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return Trained(folder / "base", folder / "adapter", model, adapted.merge_and_unload().state_dict())


def merged_by_peft(model, adapter):
    return peft_loader.load(model, adapter).merge_and_unload().state_dict()


def assert_weights(found, trained):
    assert found.keys() == trained.merged.keys()
    assert any(not value.equal(trained.merged[name]) for name, value in trained.model.state_dict().items())
    for name, expected in trained.merged.items():
        torch.testing.assert_close(found[name], expected, rtol=1e-5, atol=1e-5, equal_nan=True, msg=name)


def misnamed(trained):
    """Patterns for the modules that PEFT does not find in its own save."""
    with contextlib.suppress(RuntimeError, ValueError):  # see loads_its_own
        adapted = peft.get_peft_model(copy.deepcopy(trained.model), peft.PeftConfig.from_pretrained(trained.adapter))
        missing = adapted.load_adapter(str(trained.adapter), "default").missing_keys
        saved = {key.partition(".lora_")[0] for key in load_file(trained.adapter / WEIGHTS)}
        modules = saved & {key.partition(".lora_")[0] for key in missing}
        return sorted({re.sub(r"\.\d+\.", ".*.", name.removeprefix("base_model.model.")) for name in modules})
    return []


def facts_of(trained):
    model = trained.model
    model_type = model.config.model_type
    routers = [module for name, module in model.named_modules() if re.search(r"\.(gate|router)(\.\w+)?$", name)]
    experts = any(".expert" in name for name, _ in model.named_parameters())
    pattern = conversion._MODEL_TO_CONVERSION_PATTERN.get(model_type)
    leaves = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    return {
        "experts": experts or bool(targets_of(model)[1]),
        "default_targets": tuple(sorted(DEFAULT_TARGETS.get(model_type, ()))),
        "linear_router": experts and any(isinstance(r, nn.Linear) and r.out_features > 1 for r in routers),
        "rewrites_targets": pattern in conversion._MOE_TARGET_MODULE_MAPPING,
        "refuses": tuple(sorted(leaf for leaf in leaves if is_refused_by_peft(model, leaf))),
        "misnames": tuple(misnamed(trained)),
    }


def gate_rows(experts, rows):
    """The rows that the experts' own code puts through its activation. In the others its output is linear."""
    point = torch.full((1, rows), 0.5, dtype=torch.float64)
    moved = torch.stack([experts._apply_gate(point + step * torch.eye(rows)).sum(1) for step in (-0.25, 0, 0.25)])
    return (moved[0] - 2 * moved[1] + moved[2]).abs() > 1e-4


def assert_pairs_of_experts(trained, shards):
    """Each expert's gate, up and down, held against the rows that transformers computes them with."""
    pairs, config = lora_bridge.peft_to_megatron(lora_bridge.open_adapter(shards))
    scale, before = config["lora_alpha"] / config["r"], trained.model.state_dict()
    for name, module in trained.model.named_modules():
        for leaf in ("gate_up_proj", "up_proj", "down_proj") if hasattr(module, "is_transposed") else ():
            if f"{name}.{leaf}" not in targets_of(trained.model)[1]:
                continue
            last = len(before[f"{name}.{leaf}"]) - 1
            update = (trained.merged[f"{name}.{leaf}"] - before[f"{name}.{leaf}"])[-1]
            update = update.T if module.is_transposed else update
            gate = gate_rows(module, len(update)) if leaf == "gate_up_proj" else None
            parts = {leaf: update} if gate is None else {"gate_proj": update[gate], "up_proj": update[~gate]}
            for part, expected in parts.items():
                keys = (f"{own}.{last}.{part}.lora_A.weight" for own in (name, name.replace("language_model.", "")))
                a = next(key for key in (f"base_model.model.{key}" for key in keys) if key in pairs)
                found = scale * pairs[a.replace("lora_A", "lora_B")] @ pairs[a]
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, msg=a)


def judge_conversion(trained, folder):
    assert lora_bridge.open_adapter(trained.adapter).describe()["modules"]
    report = lora_bridge.check(trained.adapter)
    assert report.ok, report.findings
    shards = lora_bridge.convert(trained.adapter, folder / "shards", to="megatron").path
    assert_pairs_of_experts(trained, shards)
    facts = peft_facts()[trained.model.config.model_type]
    loses_some = bool(facts.misnames) and not facts.finds_stored_names
    if loses_some:
        with pytest.raises(LoraBridgeError, match="partial-load"):
            lora_bridge.convert(shards, to="peft")
    back = lora_bridge.convert(shards, folder / "back", to="peft", allow=["partial-load"] * loses_some).path
    assert lora_bridge.diff(trained.adapter, back).same
    if loses_some:  # no file can help that, so ours must be as PEFT's own
        assert_identical(load_file(back / WEIGHTS), load_file(trained.adapter / WEIGHTS))
    else:
        assert_weights(merged_by_peft(trained.model, back), trained)
    for adapter, is_applied in ((back, not loses_some), (trained.adapter, loads_its_own(trained))):
        report = lora_bridge.check(adapter, consumer="peft", shapes_only=True)
        assert report.ok == is_applied, (adapter.name, report.findings)


def loads_its_own(trained):
    """It shortens a long list of targets as it saves, and may then take a dense MLP's for the experts'."""
    try:
        assert_weights(merged_by_peft(trained.model, trained.adapter), trained)
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def finds_stored_names(trained, facts, folder):
    """Whether PEFT loads all of an adapter in which the modules that it misnames have a checkpoint's names."""
    peft_facts()[trained.model.config.model_type] = PeftFacts(**facts, finds_stored_names=True)
    try:
        renamed = lora_bridge.convert(trained.adapter, folder / "renamed", to="peft").path
        assert_weights(merged_by_peft(trained.model, renamed), trained)
    except (AssertionError, RuntimeError, ValueError, LoraBridgeError):
        return False
    return True


def judge_merge(trained, folder):
    merged = lora_bridge.merge(trained.adapter, folder / "merged").path
    assert_weights(load(trained.model, merged).state_dict(), trained)


def judge(model_type, folder):
    """A wrong result raises AssertionError."""
    with warnings.catch_warnings(action="ignore"):
        try:
            trained = train(tiny_config(model_type), folder)
        except Exception as error:
            raise CannotRun(f"{type(error).__name__}: {error}") from error
        result = Result(facts_of(trained))
        if result.facts["misnames"]:
            result.facts["finds_stored_names"] = finds_stored_names(trained, result.facts, folder)
        peft_facts()[model_type] = PeftFacts(**result.facts)  # so that the verdict is judged before it is on record
        for fact, run in (("converts", judge_conversion), ("merges", judge_merge)):
            try:
                run(trained, folder)
            except LoraBridgeError as refusal:
                result.refusals[fact] = refusal.findings[0].problem
            result.facts[fact] = fact not in result.refusals
    return result
