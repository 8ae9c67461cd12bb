"""Files that mean something else than they would from today's PEFT. Old PEFT's and torchtune's are imitations."""

import json

import pytest
import torch
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import peft_loader
from tests.judges.peft_training import train
from tests.judges.tiny_models import CONFIGS
from tests.support import CONFIG, WEIGHTS, assert_same_update, case, read_json, save_adapter

GEMMA3 = CONFIGS["llama"] | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}


@pytest.mark.parametrize("name", ["0.19.0-tf5.6.2", "0.19.1-tf4.57.6", "0.19.1-tf5.6.2", "0.22.0-tf5.27.1"])
def test_a_square_gpt_oss_adapter_is_read_by_its_model_card_or_refused(name, tmp_path):
    found = case(f"gpt_oss-down-peft{name}")
    source, major = found.copy(tmp_path / "source"), found.about["transformers"][0]
    way_out = f'orientation="{found.hints["orientation"]}" if it was trained on transformers {major}'
    with pytest.raises(LoraBridgeError, match=way_out):
        lora_bridge.open_adapter(source)
    (source / "README.md").write_text(f"### Framework versions\n\n- Transformers: {found.about['transformers']}\n")
    done = lora_bridge.convert(source, tmp_path / "out", to="peft")
    assert_same_update(peft_loader.updates(found.base, done.path), found.update)


@pytest.mark.stress
def test_gemmas_embedding_from_before_peft_0_18(tmp_path):
    run = train(GEMMA3, tmp_path, target_modules=["q_proj", "embed_tokens"], save_embedding_layers=False)
    tensors, config = load_file(run.adapter / WEIGHTS), read_json(run.adapter / CONFIG)
    del config["peft_version"]
    scaled = {key: value * (24**0.5 if "lora_embedding_B" in key else 1) for key, value in tensors.items()}
    old = save_adapter(tmp_path / "old", scaled, config)
    run.assert_merged(lora_bridge.merge(old, tmp_path / "merged").path)
    run.assert_adapter(lora_bridge.convert(old, tmp_path / "new", to="peft").path)
    assert lora_bridge.check(old, consumer="peft").verdict == "misread"
    fields = ("r", "lora_alpha", "target_modules", "peft_type", "base_model_name_or_path", "task_type")
    extracted = save_adapter(tmp_path / "extracted", tensors, {field: config[field] for field in fields})
    assert lora_bridge.diff(extracted, run.adapter).same  # no stamp, but not from PEFT either
    with pytest.raises(LoraBridgeError, match="leaves out the embedding's scale"):
        lora_bridge.convert(run.adapter, to="peft", peft_version="0.17.1")


def as_torchtune_saves(run, folder, head_size, reorders_the_base):
    def by_pair(rows):
        return rows.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)

    def by_half(rows):
        return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)

    native, exported = {}, {}
    for key, value in load_file(run.adapter / WEIGHTS).items():
        is_rotary = "v_proj" not in key and "lora_A" not in key
        native[key.lower()] = value = by_pair(value) if is_rotary and reorders_the_base else value
        exported[key] = by_half(value) if is_rotary and "lora_B" in key else value
    config = read_json(run.adapter / CONFIG)
    save_adapter(
        folder, exported, {field: config[field] for field in ("r", "lora_alpha", "target_modules", "peft_type")}
    )
    torch.save(native, folder / "adapter_model.pt")
    return folder


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_torchtune(family, use_dora, tmp_path):
    run = train(CONFIGS[family], tmp_path, target_modules=["q_proj", "k_proj", "v_proj"], use_dora=use_dora)
    config = json.loads((run.base / "config.json").read_text())
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    source = as_torchtune_saves(run, tmp_path / "epoch_0", head_size, reorders_the_base=family != "qwen2")
    run.assert_merged(lora_bridge.merge(source, tmp_path / "merged", model=run.base).path)
    run.assert_adapter(lora_bridge.convert(source, tmp_path / "peft", to="peft", model=run.base).path)
    is_right_as_it_is = family == "llama" and not use_dora
    for consumer in ("peft", "vllm"):
        assert lora_bridge.check(source, consumer=consumer, model=run.base).ok == is_right_as_it_is
