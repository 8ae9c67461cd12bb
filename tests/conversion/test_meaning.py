"""What surrounds the factors also decides an adapter's meaning: its base, its flags, its class and its extras."""

import json

import huggingface_hub.constants
import peft
import pytest
import torch
import transformers

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import peft_loader, tiny_models
from tests.support import (
    CONFIG,
    assert_same_update,
    case,
    edit_json,
    files,
    packed_by_expert,
    read_json,
    renamed,
    without,
)

LLAMA, QWEN = case("llama-all"), case("qwen3_moe-all")
NORM = "model.norm.weight"


def base_marked(folder, mark):
    tensors = published_tensors(LLAMA)
    return save_checkpoint(folder, tensors | {NORM: torch.full_like(tensors[NORM], mark)}, LLAMA.base)


def naming(folder, base, **fields):
    edit_json(LLAMA.copy(folder) / CONFIG, base_model_name_or_path=str(base), **fields)
    return folder


def test_the_base_that_was_given_is_the_one_merged_into_and_served(tmp_path):
    source = naming(tmp_path / "source", base_marked(tmp_path / "recorded", 1))
    adapter = lora_bridge.open_adapter(source, model=base_marked(tmp_path / "given", 2))
    assert load_checkpoint(lora_bridge.merge(adapter, tmp_path / "merged").path)[NORM][0] == 2
    assert f"serve {tmp_path}/given " in lora_bridge.convert(adapter, tmp_path / "out", to="vllm").next_step
    with pytest.raises(LoraBridgeError, match="name different bases"):
        lora_bridge.merge([adapter, source], tmp_path / "both")


def test_a_relative_base_is_the_same_folder_for_every_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base_marked(tmp_path / "base", 1)
    base_marked(naming(tmp_path / "source", "base") / "base", 2)
    lora_bridge.convert("source", "shards", to="megatron")
    for source in ("source", "shards"):
        assert load_checkpoint(lora_bridge.merge(source, f"{source}-merged").path)[NORM][0] == 2


def test_the_recorded_revision_is_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--base"
    (repository / "refs").mkdir(parents=True)
    for mark, revision in enumerate(["main", "v1"]):
        (repository / "refs" / revision).write_text(str(mark) * 40)
        base_marked(repository / "snapshots" / (str(mark) * 40), mark)
    done = lora_bridge.convert(naming(tmp_path / "source", "someone/base", revision="v1"), tmp_path / "out", to="vllm")
    assert done.next_step.startswith("vllm serve someone/base --revision v1 ")
    lora_bridge.convert(done.path, tmp_path / "bridge", to="megatron-bridge")
    assert load_checkpoint(lora_bridge.merge(tmp_path / "bridge", tmp_path / "merged").path)[NORM][0] == 1


def test_a_merge_leaves_out_unmerged_copies_under_any_name(tmp_path):
    base = base_marked(tmp_path / "base", 1)
    (base / "Llama-Q4_K_M.gguf").write_bytes(b"weights")
    assert "Llama-Q4_K_M.gguf" not in files(lora_bridge.merge(LLAMA, tmp_path / "out", model=base).path)


def test_with_several_adapters_a_flag_fills_in_only_what_one_does_not_state(tmp_path):
    alpha = LLAMA.config["lora_alpha"]
    unstated, stronger = LLAMA.copy(tmp_path / "unstated", lora_alpha=None), LLAMA.copy(tmp_path / "x", lora_alpha=50)
    assert not lora_bridge.diff(unstated, stronger, source_alpha=alpha).same
    lora_bridge.convert(unstated, tmp_path / "padded", to="vllm", rank=8, source_alpha=alpha)
    assert lora_bridge.diff(unstated, tmp_path / "padded", source_alpha=alpha).same
    by_expert = QWEN.copy(tmp_path / "by expert", packed_by_expert(QWEN.tensors))
    lora_bridge.convert(by_expert, tmp_path / "out", to="peft", packing="by-expert")
    assert lora_bridge.diff(by_expert, tmp_path / "out", packing="by-expert").same


def test_with_one_adapter_a_flag_overrides_and_says_so(tmp_path):
    source = LLAMA.copy(tmp_path)
    done = lora_bridge.convert(source, to="vllm", source_alpha=50)
    assert (done.config["lora_alpha"], "source_alpha=50 overrides the config" in done.notes[0]) == (50, True)
    assert lora_bridge.check(source, consumer="vllm", source_alpha=50).verdict == "misread"


def test_flags_are_never_ignored_for_an_open_adapter(tmp_path):
    adapter = lora_bridge.open_adapter(LLAMA, model=LLAMA.base)
    with pytest.raises(LoraBridgeError, match="`exclude` has no effect"):
        lora_bridge.merge(adapter, tmp_path / "out", exclude=["q_proj"])
    with pytest.raises(TypeError, match="exlcude"):
        lora_bridge.diff(adapter, adapter, exlcude=["q_proj"])


@pytest.mark.parametrize("source", [LLAMA.tensors, torch.nn.Linear(1, 1), None])
def test_what_is_no_adapter(source, tmp_path):
    with pytest.raises(LoraBridgeError, match=r"is no adapter|needs its adapter config"):
        lora_bridge.merge(source, tmp_path / "out")


def test_an_adapter_of_the_headless_class_stays_one(tmp_path):
    def headless():
        return tiny_models.build(LLAMA.base).model

    settings = {"target_modules": ["q_proj"], "alpha_pattern": {"^layers.1.self_attn.q_proj": 3}}
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False, lora_dropout=0.1, **settings)
    model, tokens = peft.get_peft_model(headless(), config).eval(), torch.tensor(tiny_models.TOKENS)
    assert isinstance(model.get_base_model(), transformers.LlamaModel)
    model.save_pretrained(tmp_path / "source")
    assert lora_bridge.check(tmp_path / "source", consumer="peft", model=LLAMA.base).verdict == "applied"
    assert lora_bridge.convert(tmp_path / "source", to="peft", model=LLAMA.base).config["lora_dropout"] == 0.1
    lora_bridge.convert(tmp_path / "source", tmp_path / "shards", to="megatron", model=LLAMA.base)
    lora_bridge.convert(tmp_path / "shards", tmp_path / "back", to="peft")
    torch.testing.assert_close(peft_loader.load(headless(), tmp_path / "back")(tokens)[0], model(tokens)[0])


def test_a_change_of_class_gets_a_note(tmp_path):
    found = case("qwen3_5_vl-all")
    done = lora_bridge.convert(
        found.copy(tmp_path, renamed(found.tensors, r"language_model\.", "")), to="peft", model_class="multimodal"
    )
    assert done.notes == ("the source's keys were another class's: load the result onto the multimodal class",)


def test_two_adapters_on_different_modules_are_not_one(tmp_path):
    tensors = renamed(renamed(LLAMA.tensors, r"\.weight", ".default.weight"), r"(o_proj.*)default", r"\1other")
    with pytest.raises(LoraBridgeError, match="are not of one adapter"):
        lora_bridge.open_adapter(LLAMA.copy(tmp_path, tensors))
    assert len(lora_bridge.convert(tmp_path, to="peft", exclude=["other"]).tensors) == len(without(tensors, "other"))


def test_tensors_that_the_config_does_not_target_get_a_note(tmp_path):
    (note,) = lora_bridge.open_adapter(LLAMA.copy(tmp_path, target_modules=["q_proj"])).notes
    assert "does not target base_model.model.model.layers.0." in note


def test_a_lost_stage_is_refused_until_it_is_allowed_or_left_out(tmp_path, cli):
    source = LLAMA.copy(tmp_path / "source", without(LLAMA.tensors, r"layers\.1"))
    refused = cli("convert", source, tmp_path / "out", "--to", "peft")
    assert refused.status == 1 and "--allow missing-layers" in refused.err
    assert not lora_bridge.check(source).ok
    assert cli("convert", source, tmp_path / "out", "--to", "peft", "--allow", "everything").status == 2
    assert cli("convert", source, tmp_path / "out", "--to", "peft", "--allow", "missing-layers").status == 0
    assert_same_update(peft_loader.updates(LLAMA.base, tmp_path / "out"), without(LLAMA.update, r"layers\.1"))
    for flags in ({"exclude": ["layers.1"]}, {"include": ["layers.0"]}):
        assert lora_bridge.diff(lora_bridge.open_adapter(source, **flags), tmp_path / "out").same
    assert not lora_bridge.open_adapter(LLAMA.copy(tmp_path / "whole"), include=["layers.0"]).notes


@pytest.mark.parametrize("options", [{"rank": 8}, {"alpha": 32}])
@pytest.mark.parametrize("name", ["lora_bias", "pissa"])
def test_what_depends_on_rank_and_scale_is_not_carried_past_a_change(name, options):
    with pytest.raises(LoraBridgeError, match="cannot go with `rank`"):
        lora_bridge.convert(case(f"refused/llama-{name}"), to="peft", model=LLAMA.base, **options)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("dora", "^", "_orig_mod."),
        ("lora_bias", r"\.(weight|bias)$", r".default.\1"),
        ("modules_to_save", r"lm_head\.", "lm_head.modules_to_save.default."),
    ],
)
def test_extras_under_raw_keys_get_pefts_own(name, old, new, tmp_path):
    found = case(f"refused/llama-{name}")
    source = found.copy(tmp_path, renamed(found.tensors, old, new))
    assert lora_bridge.check(source, consumer="peft").verdict != "applied"
    assert lora_bridge.convert(source, to="peft").tensors.keys() == found.tensors.keys()


def test_a_saved_module_that_is_left_out_leaves_the_config(tmp_path):
    found = case("refused/llama-modules_to_save")
    embedding = {"base_model.model.model.embed_tokens.weight": found.tensors["base_model.model.lm_head.weight"]}
    source = found.copy(tmp_path / "source", found.tensors | embedding, modules_to_save=["embed_tokens", "lm_head"])
    assert lora_bridge.convert(source, to="peft").config["modules_to_save"] == ["embed_tokens", "lm_head"]
    lora_bridge.convert(source, tmp_path / "out", to="peft", exclude=["lm_head"])
    assert peft_loader.load(found.base, tmp_path / "out", strict=False).modules_to_save == {"embed_tokens"}


def test_nan_in_an_extra(tmp_path):
    found = case("refused/llama-dora")
    source = found.copy(tmp_path, {k: v * torch.nan if "magnitude" in k else v for k, v in found.tensors.items()})
    assert "NaN" in lora_bridge.check(source, consumer="peft").findings[0].problem
    with pytest.raises(LoraBridgeError, match="NaN"):
        lora_bridge.convert(source, to="peft")


def test_a_verdict_is_on_the_file_with_nothing_left_out(tmp_path):
    assert lora_bridge.check(QWEN.copy(tmp_path), consumer="vllm", exclude=["experts"]).verdict == "refused"


def test_peft_misreads_rslora_on_experts_that_it_fuses(tmp_path):
    source = case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6").copy(tmp_path / "source", use_rslora=True)
    lora_bridge.convert(source, tmp_path / "out", to="peft")
    as_it_is, ours = (peft_loader.updates("qwen3_moe", folder, strict=False) for folder in (source, tmp_path / "out"))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    torch.testing.assert_close(as_it_is[name], ours[name] * 2**0.5)
    assert lora_bridge.check(source, consumer="peft").verdict == "misread"


@pytest.mark.parametrize(("dropped", "encoding"), [("peft_type", "utf-8"), ("nothing", "utf-8-sig")])
def test_configs_that_we_read_and_peft_does_not(dropped, encoding, tmp_path):
    path = LLAMA.copy(tmp_path) / CONFIG
    path.write_bytes(json.dumps(without(read_json(path), dropped)).encode(encoding))
    with pytest.raises((KeyError, ValueError, TypeError)):
        peft_loader.load(LLAMA.base, tmp_path, strict=False)
    assert lora_bridge.check(tmp_path, consumer="peft").verdict == "refused"
