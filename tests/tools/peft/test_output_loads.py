"""What is written for PEFT loads, whole, on the class and the release that it is for."""

import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import peft_loader, tiny_models
from tests.judges.peft_training import train
from tests.support import CONFIG, WEIGHTS, assert_same_update, case, cases, read_json, renamed, save_adapter
from tests.zoo import judging, shrinking

CLASSES = {
    "text": transformers.AutoModelForCausalLM,
    "multimodal": transformers.AutoModelForImageTextToText,
    "headless": transformers.AutoModel,
}


@pytest.mark.parametrize("model_class", CLASSES)
def test_a_source_keeps_its_class_and_an_option_names_one(model_class, tmp_path):
    def base():
        return CLASSES[model_class].from_pretrained(tmp_path / "base", experts_implementation="eager")

    tiny_models.build("qwen3_5_moe_vl").save_pretrained(tmp_path / "base", save_original_format=False)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}
    model = peft.get_peft_model(base(), peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    model.save_pretrained(source := tmp_path / "source")
    expected = model.merge_and_unload().state_dict()
    shards = lora_bridge.convert(source, tmp_path / "shards", to="megatron").path
    copy = lora_bridge.convert(source, tmp_path / "copy", to="peft").path
    named = lora_bridge.convert(shards, tmp_path / "named", to="peft", model_class=model_class).path
    for folder in (source, copy, named):
        torch.testing.assert_close(peft_loader.load(base(), folder).merge_and_unload().state_dict(), expected)
        assert lora_bridge.check(folder, consumer="peft").verdict == "applied"


def test_a_class_that_lacks_a_module_is_refused():
    found = case("llama-all")
    with pytest.raises(LoraBridgeError, match="text or headless"):
        lora_bridge.convert(found, to="peft", model=found.base, model_class="multimodal")


@pytest.mark.parametrize("name", ["qwen3_moe-all_linear", "qwen3_moe-per_expert", "mixtral-all_linear"])
def test_experts_that_peft_saved_apart_stay_so_where_that_loads(name, tmp_path):
    found = case(f"{name}-peft0.18.1-tf4.57.6")
    done = lora_bridge.convert(found, tmp_path / "out", to="peft", model=found.base)
    assert load_file(done.path / WEIGHTS).keys() == found.tensors.keys()
    assert_same_update(peft_loader.updates(found.base, done.path), found.update)


def test_experts_that_would_not_load_apart_are_fused(tmp_path):
    found = cases("qwen3_moe-per_expert-peft0.18.1-*")[0]
    source = found.copy(tmp_path / "source", {k: v for k, v in found.tensors.items() if "down_proj" not in k})
    done = lora_bridge.convert(source, tmp_path / "out", to="peft")
    expected = {name: delta for name, delta in found.update.items() if "down_proj" not in name}
    assert_same_update(peft_loader.updates(found.base, done.path), expected)


@pytest.mark.parametrize(("model_type", "is_written"), [("laguna", True), ("inkling2_text", False)])
def test_modules_that_peft_misnames(model_type, is_written, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        trained = judging.train(shrinking.tiny_config(model_type), tmp_path)
    if is_written:
        done = lora_bridge.convert(trained.adapter, tmp_path / "out", to="peft")
        judging.assert_weights(judging.merged_by_peft(trained.model, done.path), trained)
    else:
        with pytest.raises(LoraBridgeError, match=r"(?s)sconv.*exclude.*partial-load"):
            lora_bridge.convert(trained.adapter, to="peft")


@pytest.mark.parametrize(
    "names",
    [
        {r"vision_tower\.": "vision_tower.vision_model."},
        {r"model\.vision_tower\.": "vision_tower.vision_model.", r"model\.language_model\.": "language_model.model."},
    ],
    ids=["4.57", "4.51"],
)
def test_a_tower_and_a_base_under_the_names_of_transformers_4(names, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        trained = judging.train(shrinking.tiny_config("gemma3"), tmp_path)
    tensors, in_base = load_file(trained.adapter / WEIGHTS), trained.base / "model.safetensors"
    for new, old in names.items():
        tensors = renamed(tensors, new, old)
    save_file(renamed(load_file(in_base), r"vision_tower\.", "vision_tower.vision_model."), in_base, {"format": "pt"})
    source = save_adapter(tmp_path / "source", tensors, read_json(trained.adapter / CONFIG) | {"target_modules": []})
    done = lora_bridge.convert(source, tmp_path / "out", to="peft")
    judging.assert_weights(judging.merged_by_peft(trained.model, done.path), trained)
    merged = lora_bridge.merge(source, tmp_path / "merged").path
    judging.assert_weights(judging.load(trained.model, merged).state_dict(), trained)


def test_mergekits_biases_beside_an_embedding_pair(tmp_path):
    """An imitation: mergekit saves lora_B.bias, and sets no lora_bias."""
    targets = ["q_proj", "embed_tokens"]
    run = train(tiny_models.CONFIGS["qwen2"], tmp_path, target_modules=targets, save_embedding_layers=False)
    tensors, model = load_file(run.adapter / WEIGHTS), peft_loader.load(run.base_as_trained(), run.adapter)
    for name, module in model.named_modules():
        if name.endswith("q_proj"):
            tensors[f"{name}.lora_B.bias"] = tiny_models.seeded(name, module.base_layer.bias.shape)
            module.base_layer.bias.data += module.scaling["default"] * tensors[f"{name}.lora_B.bias"]
    run.logits, config = run.logits_of(model), read_json(run.adapter / CONFIG)
    source = save_adapter(tmp_path / "source", tensors, config)
    done = lora_bridge.convert(source, tmp_path / "out", to="peft")
    run.assert_adapter(done.path)
    assert done.kept == "same update" and lora_bridge.check(done.path, consumer="peft").ok
    no_weights = save_adapter(tmp_path / "alone", tensors, config | {"base_model_name_or_path": None})
    with pytest.raises(LoraBridgeError, match="the base's weights"):
        lora_bridge.convert(no_weights, to="peft", model=run.base_as_trained().config)
