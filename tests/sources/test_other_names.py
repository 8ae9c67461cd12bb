"""Adapters whose names or folders are another trainer's. The files of Mistral and Tinker are imitations."""

import json
import shutil
import warnings

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.checkpoints import load_checkpoint
from tests.judges import derived_models, tiny_models
from tests.judges.tiny_models import seeded
from tests.support import CONFIG, FIXTURES, WEIGHTS, case, edit_json, save_adapter
from tests.zoo import shrinking

QWEN = case("qwen3_moe-all")


def merged_logits(adapter, folder, part=None, **options):
    merged = lora_bridge.merge(adapter, folder / "merged", **options).path
    kind = getattr(transformers, json.loads((merged / "config.json").read_text())["architectures"][0])
    model = kind.from_pretrained(merged, experts_implementation="eager").eval()
    return tiny_models.logits(getattr(model, part) if part else model)


def adapt(tensors, name, weight, scale, rank=2, shared=""):
    """Add a pair to the tensors, and its update to the weight. Returns B's key."""
    *experts, rows, inputs = weight.shape
    a, b = (
        0.3 * seeded(name + factor, (*([1] if factor == shared else experts), *shape))
        for factor, shape in (("A", (rank, inputs)), ("B", (rows, rank)))
    )
    tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    weight += scale * b @ a
    return f"{name}.lora_B.weight"


@pytest.mark.parametrize("family", ["mistral", "mixtral"])
def test_mistrals_own_names_and_row_order(family, tmp_path):
    model, tensors = tiny_models.build(family).requires_grad_(False), {}
    model.save_pretrained(tmp_path / "base")
    for number, layer in enumerate(model.model.layers):
        for letter in "qkvo":
            key = adapt(
                tensors, f"layers.{number}.attention.w{letter}", getattr(layer.self_attn, f"{letter}_proj").weight, 1.5
            )
            if letter in "qk":  # it rotates neighbours, as the real and imaginary parts of one number
                tensors[key] = (
                    tensors[key].unflatten(0, (-1, 2, layer.self_attn.head_dim // 2)).transpose(1, 2).flatten(0, 2)
                )
        if family == "mistral":
            blocks = {"": [getattr(layer.mlp, f"{part}_proj").weight for part in ("gate", "up", "down")]}
        else:
            stacks = zip(layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj, strict=True)
            blocks = {f"experts.{expert}.": [*first.chunk(2), down] for expert, (first, down) in enumerate(stacks)}
        for block, weights in blocks.items():
            for leaf, weight in zip(("w1", "w3", "w2"), weights, strict=True):
                adapt(tensors, f"layers.{number}.feed_forward.{block}{leaf}", weight.data, 1.5)
    (folder := tmp_path / "run/checkpoints/checkpoint_000100/consolidated").mkdir(parents=True)
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "lora.safetensors")
    with pytest.raises(LoraBridgeError, match="source_alpha"):
        lora_bridge.open_adapter(folder, model=tmp_path / "base")
    stated = lora_bridge.open_adapter(folder / "lora.safetensors", model=tmp_path / "base", source_alpha=3)
    (folder / "params.json").write_text(json.dumps({"lora": {"enable": True, "rank": 2, "scaling": 1.5}}))
    found = merged_logits(tmp_path / "run", tmp_path, model=tmp_path / "base")
    torch.testing.assert_close(found, tiny_models.logits(model), atol=1e-4, rtol=0)
    assert lora_bridge.diff(stated, folder, model=tmp_path / "base").same
    assert lora_bridge.check(folder, model=tmp_path / "base", consumer="vllm").verdict == "refused"


@pytest.mark.stress
def test_tinkers_nemotron(tmp_path):
    fields, tensors = derived_models.CONFIGS["nemotron_h"], {}
    model = tiny_models.build(fields).requires_grad_(False)
    model.save_pretrained(tmp_path / "base")
    inner, layers = fields["mamba_num_heads"] * fields["mamba_head_dim"], "base_model.model.model.layers"
    mamba, experts = model.model.layers[0].mixer, model.model.layers[1].mixer.experts
    adapt(tensors, f"{layers}.0.mixer.gate_proj", mamba.in_proj.weight[:inner], 2)
    adapt(tensors, f"{layers}.0.mixer.x_proj", mamba.in_proj.weight[inner : 2 * inner], 2)
    adapt(tensors, f"{layers}.1.mixer.experts.w1", experts.up_proj, 2, shared="A")
    adapt(tensors, f"{layers}.1.mixer.experts.w2", experts.down_proj, 2, shared="B")
    tensors |= {f"{layers}.1.mixer.experts.w3.lora_{factor}.weight": torch.zeros(0) for factor in "AB"}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": "all-linear"}
    adapter = save_adapter(tmp_path / "adapter", tensors, config, tmp_path / "base")
    torch.testing.assert_close(merged_logits(adapter, tmp_path), tiny_models.logits(model), atol=1e-4, rtol=0)
    mamba_alone = save_adapter(
        tmp_path / "mamba", {k: v for k, v in tensors.items() if ".0." in k}, config, tmp_path / "base"
    )
    for consumer in ("peft", "vllm", "sglang"):
        assert lora_bridge.check(mamba_alone, consumer=consumer).verdict != "applied", consumer
    served = lora_bridge.convert(adapter, tmp_path / "served", to="vllm").path
    assert lora_bridge.diff(adapter, served).same


def test_an_adapter_of_omnis_thinker(tmp_path):
    thinker = shrinking.tiny_config("qwen3_omni_moe_thinker")
    thinker["text_config"]["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    fields = {"model_type": "qwen3_omni_moe", "architectures": ["Qwen3OmniMoeForConditionalGeneration"]}
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        whole = shrinking.instantiate(fields | {"enable_audio_output": False, "thinker_config": thinker})
        whole.save_pretrained(tmp_path / "base")
        settings = {"alpha_pattern": {r"^model\..*layers\.0\.self_attn\.q_proj": 40}, "modules_to_save": ["lm_head"]}
        config = LoraConfig(r=4, target_modules=r"model\.(?!audio).*\.[qv]_proj", init_lora_weights=False, **settings)
        model = get_peft_model(whole.thinker, config).eval()
        model.base_model.model.lm_head.weight.data *= 2
        model.save_pretrained(tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / CONFIG, base_model_name_or_path=str(tmp_path / "base"))
    torch.testing.assert_close(merged_logits(tmp_path / "adapter", tmp_path, "thinker"), tiny_models.logits(model))
    written = lora_bridge.convert(tmp_path / "adapter", to="peft", exclude=["lm_head"]).tensors
    assert all(key.startswith("base_model.model.thinker.") for key in written)


@pytest.mark.parametrize(
    "name", [WEIGHTS, "adapter_model.bin", CONFIG, "base/config.json", ".metadata", "__0_0.distcp"]
)
def test_a_git_lfs_pointer_is_named_in_the_place_of_any_file(name, tmp_path):
    is_checkpoint = name in (".metadata", "__0_0.distcp")
    source = FIXTURES / "bridge/shared_tp2_ep2/iter_0000001" if is_checkpoint else QWEN
    folder = shutil.copytree(source, tmp_path / "adapter")
    if name.endswith(".bin"):
        (folder / WEIGHTS).unlink()
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1049\n")
    with pytest.raises(LoraBridgeError, match="Git LFS pointer"):
        lora_bridge.convert(folder, to="peft", model=QWEN.base if is_checkpoint else folder / "base")


def test_a_root_in_the_hubs_cache_means_its_main_revision(tmp_path):
    root = tmp_path / "models--someone--base"
    tiny_models.build(QWEN.base).save_pretrained(root / "snapshots/1a")
    tiny_models.build("llama").save_pretrained(root / "snapshots/2b")
    with pytest.raises(LoraBridgeError, match="2 revisions"):
        lora_bridge.open_adapter(QWEN, model=root)
    (root / "refs").mkdir()
    (root / "refs/main").write_text("1a")
    assert lora_bridge.convert(QWEN, to="peft", model=root).config["base_model_name_or_path"] == "someone/base"
    merged = lora_bridge.merge(QWEN, tmp_path / "merged", model=root).path
    assert load_checkpoint(merged).keys() == load_checkpoint(root / "snapshots/1a").keys()


def test_torchtunes_last_epoch(tmp_path):
    for epoch in (2, 10):
        QWEN.copy(tmp_path / f"epoch_{epoch}", lora_alpha=epoch)
    (tmp_path / "recipe_state").mkdir()
    assert lora_bridge.open_adapter(tmp_path).config["lora_alpha"] == 10
