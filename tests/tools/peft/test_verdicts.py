"""`check --for peft` against PEFT itself, on configs whose fields are varied at random."""

import json
import os
import random
import shutil
import warnings

import peft
import pytest
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

import lora_bridge
from tests.judges import peft_loader, tiny_models
from tests.suites import SEED
from tests.support import CONFIG, WEIGHTS, case, read_json, without

ABSENT = object()
ATTENTION, MLP = ["q_proj", "k_proj", "v_proj", "o_proj"], ["gate_proj", "up_proj", "down_proj"]
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
VALUES = {
    "peft_type": [ABSENT, None, "lora"],
    "task_type": [ABSENT, None, "CAUSAL_LM", "causal_lm", "SEQ_CLS"],
    "r": [3.0],
    "lora_alpha": [ABSENT, None, 0, 2.5],
    "lora_dropout": [ABSENT, None, 0.1, 2],
    "bias": [ABSENT, None, "all", "lora_only", "some"],
    "fan_in_fan_out": [None, True],
    "use_rslora": [None, True],
    "lora_bias": [None, True],
    "inference_mode": [ABSENT, False],
    "init_lora_weights": [ABSENT, None, True, False, "gaussian", "Gaussian", "true", "eva", "nora", "mica"],
    "target_modules": [
        *(ABSENT, None, [], "all-linear", ".*", ".*_proj", r".*\.[qv]_proj", "q_proj", ["nothing"]),
        *(ATTENTION, ATTENTION + MLP, MLP, ATTENTION[:2], [*ATTENTION, "up_proj"], [*ATTENTION, "down_proj"]),
        *([*ATTENTION, "gate"], [*ATTENTION, "experts"], [*ATTENTION, "mlp"], [*ATTENTION, "lm_head"]),
        [*ATTENTION, "w1", "w2", "w3"],
    ],
    "target_parameters": [ABSENT, None, [], FUSED, FUSED[:1], FUSED[1:], FUSED[0], [*FUSED, "q_proj.weight"]],
    "exclude_modules": [["o_proj"], r".*layers\.1\..*", ["nothing"]],
    "layers_to_transform": [[], [0], 1, [0, 1]],
    "layers_pattern": ["layers", "h", ["h", "layers"]],
    "modules_to_save": [[], ["lm_head"], ["norm"], ["score"], ["o_proj"]],
    "rank_pattern": [ABSENT, None, {"nothing": 5}, {"q_proj": 3}],
    "alpha_pattern": [ABSENT, None, {"q_proj": 11}, {"down_proj": 11}],
    "trainable_token_indices": [[1, 2]],
    "peft_version": [ABSENT, None],
    "unknown_field": [1],
}
SOURCES = [
    *(f"{family}-all" for family in ("llama", "qwen3_moe", "deepseek_v3", "gpt_oss", "qwen3_5_moe")),
    *(f"qwen3_moe-{variant}" for variant in ("down", "gate_up", "all_linear", "target_modules")),
    *(f"{family}-per_expert-peft0.18.1-tf4.57.6" for family in ("qwen3_moe", "mixtral", "deepseek_v3")),
]
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 12))


def outcome(found, folder, meant):
    """What PEFT does with the folder, given the update that it means."""
    try:
        held = peft_loader.updates(found.base, folder, strict=False)
    except Exception:
        return "refused"
    for name, delta in held.items():
        if name not in meant or ((delta - meant[name]).abs() > 1e-5)[delta != 0].any():
            return "misread"
    return (
        "applied"
        if held.keys() == meant.keys() and all(held[n].allclose(meant[n], atol=1e-5) for n in held)
        else "dropped"
    )


def varied(config, chance):
    changes = {field: chance.choice(VALUES[field]) for field in chance.sample(sorted(VALUES), chance.randint(1, 2))}
    if chance.random() < 0.5:
        changes["target_modules"] = chance.choice(VALUES["target_modules"])
    return {field: value for field, value in (config | changes).items() if value is not ABSENT}, changes


@pytest.mark.sweep
@pytest.mark.parametrize("name", SOURCES)
def test_the_verdict_is_what_peft_does(name, tmp_path):
    found, chance, judged, wrong = case(name), random.Random(f"{name}{SEED}"), set(), []
    folder = found.copy(tmp_path / "varied")
    for config, changes in [(found.config, {}), *(varied(found.config, chance) for _ in range(ROUNDS))]:
        (folder / CONFIG).write_text(json.dumps(config))
        stated = {} if config.get("lora_alpha") else {"source_alpha": found.config["lora_alpha"]}
        verdict = lora_bridge.check(folder, consumer="peft", shapes_only=True, model=found.base, **stated).verdict
        if verdict == "invalid":
            continue
        meant = found.update
        if changes.keys() & {"lora_alpha", "use_rslora", "alpha_pattern", "rank_pattern"}:
            lora_bridge.convert(folder, tmp_path / "clean", to="peft", model=found.base, force=True, **stated)
            meant = peft_loader.updates(found.base, tmp_path / "clean")
        judged.add(verdict)
        # PEFT's merge needs a bias in the base, and its forward pass doesn't.
        if not config.get("lora_bias") or verdict == "refused":
            actual = outcome(found, folder, meant)
            wrong += [(changes, verdict, actual)] * (verdict != actual)
    assert not wrong, "\n".join(map(str, wrong))
    assert {"applied", "refused"} <= judged


def test_gate_and_up_in_target_modules_double_the_rank_of_fused_experts(tmp_path, cli):
    found = case("qwen3_moe-all")
    report = lora_bridge.check(found.copy(tmp_path / "a", target_modules=ATTENTION + MLP), consumer="peft")
    assert report.verdict == outcome(found, tmp_path / "a", found.update) == "refused"
    assert cli(*report.command.split()[1:]).status == 0
    assert outcome(found, tmp_path / "a-peft", found.update) == "applied"


@pytest.mark.parametrize(("beside", "expected"), [(True, "misread"), (False, "refused")])
def test_a_file_by_another_name_is_not_the_one_that_peft_reads(beside, expected, tmp_path):
    found = case("llama-all")
    folder = found.copy(tmp_path, {key: 2 * value for key, value in found.tensors.items()})
    shutil.copy(found.folder / WEIGHTS, folder / "step-5.safetensors")
    if not beside:
        (folder / WEIGHTS).unlink()
    verdict = lora_bridge.check(folder / "step-5.safetensors", consumer="peft").verdict
    assert verdict == outcome(found, folder, found.update) == expected


@pytest.mark.parametrize(
    ("name", "tensors", "fields", "expected"),
    [
        ("dora", "", {"use_dora": False}, "dropped"),
        ("dora", "magnitude", {}, "misread"),
        ("lora_bias", "", {"lora_bias": False}, "dropped"),
        ("modules_to_save", "lm_head", {}, "refused"),
        *((name, "", {}, "applied") for name in ("dora", "lora_bias", "modules_to_save")),
    ],
)
def test_settings_and_tensors_that_need_each_other(name, tensors, fields, expected, tmp_path):
    found = case(f"refused/llama-{name}")
    folder = found.copy(tmp_path, without(found.tensors, tensors or "^$"), **fields)
    assert lora_bridge.check(folder, consumer="peft").verdict == expected
    if expected == "refused":
        with pytest.raises(KeyError):
            peft_loader.load(found.base, folder, strict=False)
    else:
        ours, trained = (
            tiny_models.logits(peft_loader.load(found.base, f, strict=False)) for f in (folder, found.folder)
        )
        assert ours.equal(trained) == (expected == "applied")


def test_a_resized_head_is_carried_with_a_note_to_resize_the_base(tmp_path):
    found, key = case("refused/llama-modules_to_save"), "base_model.model.lm_head.weight"
    folder = found.copy(tmp_path, found.tensors | {key: found.tensors[key].repeat(2, 1)})
    assert "is for 128 tokens, and the model has 64" in lora_bridge.convert(folder, to="peft").notes[0]
    assert "resize it before loading" in lora_bridge.check(folder, consumer="peft").notes[0]
    assert outcome(found, folder, {}) == "refused"  # without that


def test_mxfp4_experts_are_no_parameters_for_peft_to_adapt():
    found = case("gpt_oss-all")
    model = tiny_models.build(found.base)
    for layer in model.model.layers:  # as transformers leaves them once it has loaded packed weights
        layer.mlp.experts = Mxfp4GptOssExperts(model.config)
        for name in ("gate_up_proj", "down_proj"):
            setattr(layer.mlp.experts, name, layer.mlp.experts._parameters.pop(name).data)
    with warnings.catch_warnings(action="ignore"):
        loaded = peft.PeftModel.from_pretrained(model, found.folder)
    assert not any("experts" in name and "lora" in name for name, _ in loaded.named_parameters())
    config = read_json(found.base / "config.json") | {"quantization_config": {"quant_method": "mxfp4"}}
    report = lora_bridge.check(found, consumer="peft", model=config)
    assert (report.verdict, report.command, "MXFP4" in report.findings[0].problem) == ("dropped", None, True)
    assert "mxfp4" in lora_bridge.convert(found, to="peft", model=config).notes[0]
