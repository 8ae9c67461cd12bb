"""All that was trained is carried, merged or refused by name, wherever it lies. The trainers' files are imitations."""

import json
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.judges import peft_loader, tiny_models
from tests.support import case, edit_json, read_json

QWEN, LLAMA = case("qwen3_moe-all"), case("llama-all")
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 24), "v_head.summary.bias": torch.ones(1)}


def load(folder, **changes):
    kind = getattr(transformers, read_json(folder / "config.json")["architectures"][0])
    return kind.from_pretrained(folder, experts_implementation="eager", **changes).eval()


def trained(name, folder, unfrozen=(), config=None, **settings):
    """A PeftModel with noise on its pairs, and on the base's weights that have one of these words in their names."""
    tiny_models.build(name).save_pretrained(folder / "base")
    lora = peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj", "v_proj"]} | settings)
    model = peft.get_peft_model(load(folder / "base", **config or {}), lora)
    for key, parameter in model.named_parameters():
        if "lora_" in key or any(word in key for word in unfrozen):
            parameter.requires_grad_().data += 0.1 * tiny_models.seeded(key, parameter.shape)
    return model.eval()


def assert_same_model(found, expected):
    weights = [model.merge_and_unload() if hasattr(model, "peft_config") else model for model in (found, expected)]
    torch.testing.assert_close(*(model.state_dict() for model in weights))


def in_peft(folder, adapter):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(load(folder / "base"), adapter)


@pytest.mark.parametrize(("file", "save"), [("vit.safetensors", save_file), ("non_lora_trainables.bin", torch.save)])
def test_a_tower_in_a_file_of_its_own(file, save, tmp_path):
    model, source = trained("qwen3_vl_moe", tmp_path, [".visual."]), tmp_path / "adapter"
    model.save_pretrained(source)
    save({key: value.clone() for key, value in model.state_dict().items() if ".visual." in key}, source / file)
    assert_same_model(load(lora_bridge.merge(source, tmp_path / "merged").path), model)
    carried = lora_bridge.convert(source, tmp_path / "peft", to="peft").path
    assert_same_model(in_peft(tmp_path, carried), load(tmp_path / "merged"))
    assert [lora_bridge.check(one, consumer="peft").verdict for one in (source, carried)] == ["dropped", "applied"]
    with pytest.raises(LoraBridgeError, match=rf"(?s){file}.*merge_rest"):
        lora_bridge.convert(source, to="vllm")
    assert lora_bridge.convert(source, to="vllm", exclude=[file]).kept == "lossy"


@pytest.mark.parametrize("as_state_dict", [False, True], ids=["live", "a whole state dict"])
@pytest.mark.parametrize(
    ("name", "unfrozen", "settings"),
    [
        ("qwen3_vl_moe", ["merger", "embed_tokens"], {}),
        ("qwen2", ["norm", "0.self_attn.q_proj.base_layer"], {}),
        ("qwen3_moe", ["mlp.gate.", "1.mlp.experts"], {"target_parameters": ["experts.down_proj"]}),
    ],
)
def test_unfrozen_weights(name, unfrozen, settings, as_state_dict, tmp_path):
    source = model = trained(name, tmp_path, unfrozen, **settings)
    if as_state_dict:
        model.peft_config["default"].save_pretrained(tmp_path / "step")
        torch.save(model.state_dict(), source := tmp_path / "step/pytorch_model.bin")
    carried = lora_bridge.convert(source, tmp_path / "peft", to="peft")
    assert carried.tensor_count < len(model.state_dict()) * 0.7  # what is as in the base is dropped
    assert_same_model(load(lora_bridge.merge(source, tmp_path / "merged").path), model)
    assert_same_model(in_peft(tmp_path, carried.path), load(tmp_path / "merged"))


def test_a_whole_state_dict_with_a_frozen_base_is_a_plain_adapter(tmp_path):
    model = trained("qwen3_moe", tmp_path)
    whole = lora_bridge.open_adapter(model.state_dict(), model.peft_config["default"])
    assert lora_bridge.diff(lora_bridge.convert(whole, tmp_path / "out", to="vllm").path, model).same


@pytest.mark.parametrize(
    ("file", "save"), [("value_head.safetensors", save_file), ("pytorch_model.bin", torch.save)], ids=["ours", "TRL's"]
)
def test_a_value_head_travels_or_is_refused(file, save, tmp_path):
    source, base = tmp_path / "adapter", tmp_path / "base"
    trained("llama", tmp_path).save_pretrained(source)
    save(VALUE_HEAD, source / file)
    for done in (lora_bridge.convert(source, tmp_path / "peft", to="peft"), lora_bridge.merge(source, tmp_path / "m")):
        assert (done.path / file).read_bytes() == (source / file).read_bytes()
    assert lora_bridge.diff(source, tmp_path / "peft").same
    for refused in (lambda: lora_bridge.convert(source, to="vllm"), lambda: refit.WeightStream(base, source)):
        with pytest.raises(LoraBridgeError, match=file):
            refused()
    bare = lora_bridge.convert(source, tmp_path / "served", to="vllm", exclude=[file])
    assert bare.kept == "lossy" and not lora_bridge.diff(source, bare.path).same


def test_a_file_that_nothing_explains_is_refused_by_name(tmp_path):
    source = LLAMA.copy(tmp_path / "source")
    torch.save({"probe": {"weight": torch.ones(2, 24)}}, source / "probe.pt")
    with pytest.raises(LoraBridgeError, match=r"(?s)probe\.pt.*probe\.weight.*unexplained-files"):
        lora_bridge.open_adapter(source)
    done = lora_bridge.convert(source, tmp_path / "out", to="peft", allow=["unexplained-files"])
    assert done.kept == "lossy" and lora_bridge.diff(done.path, LLAMA.copy(tmp_path / "clean")).same


def test_optimizer_state_snapshots_and_copies_of_the_model_are_ordinary(tmp_path):
    source, model = LLAMA.copy(tmp_path), peft_loader.load(LLAMA.base, LLAMA.folder)
    optimizer = torch.optim.Adam(model.requires_grad_().parameters())
    model(torch.tensor(tiny_models.TOKENS)).logits.sum().backward()
    optimizer.step()
    for name in ("optimizer.pt", "adam.pt"):
        torch.save(optimizer.state_dict(), source / name)
    for name in ("rng_state_0.pth", "scheduler.pt", "training_args.bin", "pytorch_model_fsdp.bin"):
        (source / name).write_text("not opened")
    torch.save({"step": 3}, source / "progress.pt")
    save_file(LLAMA.tensors, source / "best.safetensors")
    merged = model.merge_and_unload()
    merged.save_pretrained(source)
    torch.save(merged.state_dict(), source / "merged.pt")
    done = lora_bridge.convert(source, to="vllm")
    assert (done.kept, done.notes) == ("bit-exact", ())


ROPE = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}


@pytest.mark.parametrize("as_4_spells_it", [False, True])
@pytest.mark.parametrize(("name", "changes"), [("llama", ROPE), ("qwen3_moe", {"num_experts_per_tok": 3})])
def test_a_changed_config_is_merged(name, changes, as_4_spells_it, tmp_path):
    model, source = trained(name, tmp_path, config=changes), tmp_path / "adapter"
    model.save_pretrained(source)
    model.config.save_pretrained(source)
    if as_4_spells_it:
        fields = read_json(tmp_path / "base/config.json")
        fields |= {"rope_theta": fields.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
        (tmp_path / "base/config.json").write_text(json.dumps(fields))
    served = lora_bridge.convert(source, tmp_path / "served", to="vllm", merge_rest=tmp_path / "rest").path
    carried = lora_bridge.convert(source, tmp_path / "peft", to="peft").path
    results = [
        load(lora_bridge.merge(one, tmp_path / f"m{n}").path) for n, one in enumerate((source, model, carried, served))
    ]
    for result in results:
        torch.testing.assert_close(tiny_models.logits(result), tiny_models.logits(model), atol=1e-4, rtol=0)
    assert (tiny_models.logits(in_peft(tmp_path, source)) - tiny_models.logits(model)).abs().max() > 1e-2
    with pytest.raises(LoraBridgeError, match=r"config\.json is the model's config"):
        lora_bridge.convert(source, to="vllm")


def test_a_config_that_a_trainer_only_saved_again_changes_nothing(tmp_path):
    source = QWEN.copy(tmp_path)
    config = transformers.AutoConfig.from_pretrained(QWEN.base)
    config.save_pretrained(source)
    edit_json(source / "config.json", use_cache=False, dtype="bfloat16", pad_token_id=7, attention_dropout=0.1)
    assert lora_bridge.convert(source, to="vllm").notes == ()
