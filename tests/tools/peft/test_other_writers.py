"""Files as other trainers write them, and as people really have them.

Every file here is an imitation, made from a real PEFT adapter after the writer's source. None was saved by that writer.
"""

import json
import re

import huggingface_hub
import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import peft_loader
from tests.support import (
    CONFIG,
    WEIGHTS,
    assert_identical,
    assert_same_update,
    case,
    packed_by_expert,
    renamed,
    without,
)
from tests.tools.art.test_art import HYBRID as ARTS_HYBRID
from tests.tools.art.test_art import as_art_converts_it

QWEN, HYBRID, OSS = case("qwen3_moe-all"), case("qwen3_5_moe_vl-all"), case("gpt_oss-all")


def assert_reads_as(found, source, **hints):
    wrapped = "multimodal" if any("language_model" in key for key in found.tensors) else "text"
    assert_identical(lora_bridge.convert(source, to="peft", model_class=wrapped, **hints).tensors, found.tensors)


def stacked(found):
    tensors, rank = {}, found.config["r"]
    for key, value in found.tensors.items():
        if match := re.fullmatch(r"(.*experts)\.(base_layer\.)?(lora_[AB]\.weight)", key):
            key = f"{match[1]}.{'gate_up' if match[2] else 'down'}_proj.{match[3]}"
            value = value.view(4, rank, -1) if "lora_A" in key else value.view(-1, rank, 4).permute(2, 0, 1)
        tensors[key] = value
    return tensors


def as_tinker(found):
    tensors = {}
    for key, value in stacked(found).items():
        if "gate_up_proj" in key:
            halves = (value[:, ::2], value[:, 1::2]) if found is OSS else value.chunk(2, 1)
            for leaf, half in zip(("w1", "w3"), halves, strict=True):
                tensors[key.replace("gate_up_proj", leaf)] = value if "lora_A" in key else half
        elif "in_proj_qkv" in key:
            for part, rows in zip("qkv", (slice(16), slice(16, 32), slice(32, None)), strict=True):
                tensors[key.replace("_qkv", f"_{part}")] = value if "lora_A" in key else value[rows]
        else:
            tensors[key.replace("experts.down_proj", "experts.w2")] = value
    return renamed(tensors, r"\.self_attn\.", ".attn.") if found is OSS else renamed(tensors, r"language_model\.", "")


@pytest.mark.parametrize(
    "fields",
    [
        {"lora_B_layout": "grouped_by_expert"},
        {"unsloth_fused_expert_lora": {"lora_B_layout": "grouped_by_expert"}},
        {"auto_mapping": {"unsloth_fixed": True, "unsloth_fused_expert_lora": {"lora_B_layout": "grouped_by_expert"}}},
    ],
)
def test_unsloth_with_a_marker(fields, tmp_path):
    assert_reads_as(QWEN, QWEN.copy(tmp_path / "a", packed_by_expert(QWEN.tensors), **fields))
    assert_reads_as(
        QWEN, QWEN.copy(tmp_path / "b", **json.loads(json.dumps(fields).replace("grouped_by_expert", "rank_major")))
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"auto_mapping": {"unsloth_fixed": True}},
        {"lora_B_layout": "diagonal"},
        {"lora_B_layout": "rank_major", "unsloth_fused_expert_lora": {"lora_B_layout": "grouped_by_expert"}},
    ],
)
def test_unsloth_with_no_usable_marker_needs_the_flag(fields, tmp_path):
    source = QWEN.copy(tmp_path, packed_by_expert(QWEN.tensors), **fields)
    with pytest.raises(LoraBridgeError, match="packing"):
        lora_bridge.open_adapter(source)
    assert_reads_as(QWEN, source, packing="by-expert")


def test_axolotl_nests_the_other_way(tmp_path):
    swapped = renamed(
        QWEN.tensors, r"experts\.(base_layer\.)?", lambda m: "experts." if m[1] else "experts.base_layer."
    )
    assert_reads_as(QWEN, QWEN.copy(tmp_path, swapped))


def test_stacked_files(tmp_path):
    assert_reads_as(QWEN, QWEN.copy(tmp_path / "qwen", stacked(QWEN)))
    source = OSS.copy(tmp_path / "oss", stacked(OSS))
    with pytest.raises(LoraBridgeError, match="row_order="):
        lora_bridge.open_adapter(source)
    assert_reads_as(OSS, source, row_order="hf")


@pytest.mark.parametrize("found", [QWEN, HYBRID, OSS], ids=str)
def test_tinker(found, tmp_path):
    assert_reads_as(found, found.copy(tmp_path, as_tinker(found), target_modules="all-linear", target_parameters=None))


def test_tinker_with_shared_factors_placeholders_and_its_name_for_the_head(tmp_path):
    tensors, scale = without(as_tinker(QWEN), "self_attn|layers.0"), QWEN.config["lora_alpha"] / QWEN.config["r"]
    parent = "base_model.model.model.layers.1.mlp.experts"
    for key in (f"{parent}.w1.lora_A.weight", f"{parent}.w2.lora_B.weight"):
        tensors[key] = tensors[key][:1]
    tensors |= {f"{parent}.w3.lora_{factor}.weight": torch.empty(0) for factor in "AB"}
    head = "base_model.model.model.unembed_tokens"
    tensors |= {f"{head}.lora_A.weight": torch.ones(3, 24), f"{head}.lora_B.weight": torch.arange(192.0).view(64, 3)}
    source = QWEN.copy(tmp_path / "source", tensors, target_modules=[], target_parameters=None)
    lora_bridge.convert(source, tmp_path / "out", to="peft")
    gate, down, lm_head = (
        scale * tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]
        for module in (f"{parent}.w1", f"{parent}.w2", head)
    )
    expected = {
        "model.layers.1.mlp.experts.gate_up_proj": torch.cat([gate, 0 * gate], 1),
        "model.layers.1.mlp.experts.down_proj": down,
        "lm_head.weight": lm_head,
    }
    assert_same_update(peft_loader.updates(QWEN.base, tmp_path / "out"), expected)


def test_shards_joined_into_one_file_do_not_tell_their_row_order(tmp_path):
    source = HYBRID.copy(tmp_path, as_art_converts_it(ARTS_HYBRID))
    with pytest.raises(LoraBridgeError, match="row_order="):
        lora_bridge.open_adapter(source)
    original = lora_bridge.open_adapter(HYBRID, model=HYBRID.base, exclude=["in_proj_[ab]", "shared_expert"])
    assert lora_bridge.diff(original, source, row_order="megatron").same


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"\.weight$", ".default.weight"),
        (r"^base_model\.model\.", ""),
        (r"^base_model\.model\.model\.language_model\.", ""),
        (r"language_model\.", ""),
        (r"model\.language_model\.", "language_model.model."),
        (r"^", "module._orig_mod."),
        (r"(layers\.\d\.)", r"\1_checkpoint_wrapped_module."),
    ],
)
def test_prefixes_and_adapter_names(old, new, tmp_path):
    assert_reads_as(HYBRID, HYBRID.copy(tmp_path, renamed(HYBRID.tensors, old, new)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_windows(encoding, tmp_path):
    source = QWEN.copy(tmp_path, rank_pattern=None, use_rslora=None, r=3.0, from_the_future={"é": [1]})
    text = json.dumps(json.loads((source / CONFIG).read_text()), indent=2, ensure_ascii=False)
    (source / CONFIG).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_reads_as(QWEN, source)


def test_a_development_stamp(tmp_path):
    old = case("olmoe-gate_up-peft0.18.1-tf5.6.2")
    assert lora_bridge.diff(old, old.copy(tmp_path, peft_version="0.18.2.dev0@4f2a9c1"), model=old.base).same


def test_a_weights_file_by_its_path_and_a_pickled_one(tmp_path):
    source = QWEN.copy(tmp_path)
    assert_reads_as(QWEN, source / WEIGHTS)
    (source / WEIGHTS).unlink()
    torch.save(QWEN.tensors, source / "adapter_model.bin")
    assert_reads_as(QWEN, source)
    torch.save({"weights": json.JSONDecoder}, source / "adapter_model.bin")
    with pytest.raises(LoraBridgeError, match="never unpickled"):
        lora_bridge.open_adapter(source)


def test_a_folder_of_adapters_that_are_no_steps_says_which_to_choose(tmp_path):
    for size in (90, 100):
        QWEN.copy(tmp_path / f"trial-{size}")
    with pytest.raises(LoraBridgeError, match=r"(?s)trial-100, trial-90.*such as .*trial-100"):
        lora_bridge.open_adapter(tmp_path)


def test_hub_ids_go_through_the_real_client_and_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))

    def snapshot(name):
        repository, commit = tmp_path / f"models--someone--{name}", "c" * 40
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        (repository / "snapshots" / commit).mkdir(parents=True)
        return repository / "snapshots" / commit

    (snapshot("base") / "config.json").write_bytes((QWEN.base / "config.json").read_bytes())
    adapter = QWEN.copy(snapshot("adapter"))
    (adapter / CONFIG).write_text(json.dumps(QWEN.config | {"base_model_name_or_path": "someone/base"}))
    assert_reads_as(QWEN, "someone/adapter")
    with pytest.raises(LoraBridgeError, match="the Hub did not serve it"):
        lora_bridge.open_adapter("someone/absent")
