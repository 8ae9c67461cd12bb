"""All that PEFT's LoRA saves besides pairs. The judge is the model that PEFT trained, and not its merge."""

import dataclasses

import peft
import pytest
import torch
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.checkpoints import load_checkpoint
from tests.judges.peft_training import train
from tests.judges.tiny_models import CONFIGS
from tests.support import CONFIG, DEVICES, WEIGHTS, assert_identical, edit_json, read_json, save_adapter, without
from tests.zoo.shrinking import tiny_config

MODELS = {
    f"{name}{'-tied' * tied}": CONFIGS[name] | {"tie_word_embeddings": tied}
    for name in ("qwen2", "qwen2_moe")
    for tied in (False, True)
}
VOCABULARY = ["embed_tokens", "lm_head"]
KINDS = {
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and still tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved blocks": {"modules_to_save": ["mlp", "input_layernorm"]},
    "added tokens": {"modules_to_save": VOCABULARY, "tokens": 72},
    "added tokens, head alone": {"modules_to_save": ["lm_head"], "tokens": 72},
    "fewer tokens": {"tokens": 60},
    "added tokens under LoRA": {"target_modules": ["q_proj", *VOCABULARY], "tokens": 72},
    "LoRA on the head": {"target_modules": ["lm_head"]},
    "LoRA on the embedding": {"target_modules": ["embed_tokens"]},
    "LoRA tied": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [17, 5]},
    "new tokens": {"trainable_token_indices": [71, 5], "tokens": 72},
    "new tokens alone": {
        "trainable_token_indices": {name: [65, 64] for name in VOCABULARY},
        "tokens": 66,
        "save_embedding_layers": False,
    },
    "other tokens on each side": {"trainable_token_indices": {"embed_tokens": [17, 5], "lm_head": [9]}},
    "tokens of the head": {"trainable_token_indices": {"lm_head": [9]}},
    "tokens and LoRA on the head": {"trainable_token_indices": [17, 5], "target_modules": ["lm_head"]},
    "all biases": {"bias": "all"},
    "LoRA's biases": {"bias": "lora_only"},
    "lora_bias": {"lora_bias": True, "bias": "all", "target_modules": ["q_proj", "k_proj"], "use_rslora": True},
    "DoRA": {"use_dora": True, "target_modules": ["q_proj", "o_proj", "embed_tokens"]},
    "PiSSA": {"init_lora_weights": "pissa", "rank_pattern": {"o_proj": 2}},
    "OLoRA": {"init_lora_weights": "olora"},
    "PiSSA and DoRA": {"init_lora_weights": "pissa", "use_dora": True},
    "classifier": {"task_type": "SEQ_CLS"},
    "reward model": {"task_type": "SEQ_CLS", "labels": 1, "tokens": 72},
    "token classifier": {"task_type": "TOKEN_CLS"},
}


def converts_and_merges(run, folder):
    assert lora_bridge.check(run.adapter).ok
    assert lora_bridge.check(run.adapter, consumer="peft").verdict == "applied"
    back = lora_bridge.convert(run.adapter, folder / "back", to="peft").path
    run.assert_adapter(back)
    assert lora_bridge.diff(run.adapter, back).same
    run.assert_merged(lora_bridge.merge(run.adapter, folder / "merged").path)


@pytest.mark.sweep
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("kind", KINDS)
def test_it_converts_and_merges_to_the_trained_logits(kind, model, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", 200)
    monkeypatch.setattr("lora_bridge.adapter.extras._BAND_ELEMENTS", 200)
    converts_and_merges(train(MODELS[model], tmp_path, **KINDS[kind]), tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "bias": "all", "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_fc"], "init_lora_weights": "pissa", "fan_in_fan_out": True}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["mlp", "wte"], "tokens": 130}),
        ("mixtral", {"modules_to_save": ["mlp"]}),
        ("gpt_oss", {"modules_to_save": ["experts"], "bias": "all"}),
        ("qwen3_5_vl", {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["merger"]}),
    ],
    ids=str,
)
def test_other_layouts(model_type, settings, tmp_path):
    converts_and_merges(train(CONFIGS.get(model_type) or tiny_config(model_type), tmp_path, **settings), tmp_path)


@pytest.mark.parametrize(
    ("kind", "tied"), [("tokens", True), ("LoRA tied", True), ("saved and still tied", True), ("saved head", False)]
)
def test_a_head_is_untied_only_if_one_side_changed(kind, tied, tmp_path):
    run = train(MODELS["qwen2-tied"], tmp_path, **KINDS[kind])
    merged = lora_bridge.merge(run.adapter, tmp_path / "merged").path
    assert read_json(merged / "config.json")["tie_word_embeddings"] == tied
    assert ("lm_head.weight" in read_json(merged / "model.safetensors.index.json")["weight_map"]) != tied


def test_a_classifiers_labels_are_those_beside_it(tmp_path):
    run = train(MODELS["qwen2"], tmp_path, **KINDS["classifier"])
    (run.adapter / "config.json").write_text('{"id2label": {"0": "no", "1": "maybe", "2": "yes"}}')
    config = read_json(lora_bridge.merge(run.adapter, tmp_path / "merged").path / "config.json")
    assert config["label2id"] == {"no": 0, "maybe": 1, "yes": 2}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["added tokens under LoRA", "tokens", "lora_bias", "PiSSA and DoRA", "saved blocks"])
def test_a_stream_has_the_merges_values(kind, device, tmp_path):
    run = train(MODELS["qwen2_moe"], tmp_path, **KINDS[kind])
    merged = load_checkpoint(lora_bridge.merge(run.adapter, tmp_path / "merged").path)
    weights = {key: value.to(device) for key, value in load_checkpoint(run.base).items()}
    streamed = dict(refit.WeightStream(weights, run.adapter, model=run.base))
    assert {value.device.type for value in streamed.values()} == {device}
    assert_identical({key: value.cpu() for key, value in streamed.items()}, merged)


def test_a_stream_refuses_to_untie(tmp_path):
    run = train(MODELS["qwen2-tied"], tmp_path, **KINDS["saved head"])
    with pytest.raises(LoraBridgeError, match="ties its head"):
        refit.WeightStream(run.base, run.adapter)


@pytest.mark.sweep
@pytest.mark.parametrize("model", ["qwen2", "qwen2-tied"])
@pytest.mark.parametrize(
    ("kind", "rank", "note"),
    [
        ("PiSSA", 6, "doubles the rank"),
        ("OLoRA", 6, "doubles the rank"),
        ("tokens", 3, "became a pair"),
        ("other tokens on each side", 3, "became a pair"),
        ("tokens and LoRA on the head", 5, "became a pair"),
        ("LoRA on the head", 3, "the base has the same values"),
    ],
)
def test_with_the_base_at_hand_it_becomes_a_plain_lora(kind, rank, note, model, tmp_path):
    run = train(MODELS[model], tmp_path, **KINDS[kind])
    done = lora_bridge.convert(run.adapter, tmp_path / "plain", to="megatron")
    assert done.config["r"] <= rank and note in " ".join(done.notes)
    assert lora_bridge.diff(run.adapter, done.path).same
    run.assert_adapter(lora_bridge.convert(done.path, tmp_path / "back", to="peft").path)
    with pytest.raises(LoraBridgeError, match="cannot hold"):
        (run.base / "model.safetensors.index.json").unlink()
        for file in run.base.glob("*.safetensors"):
            file.unlink()
        lora_bridge.convert(run.adapter, tmp_path / "refused", to="megatron")


def test_a_base_that_cannot_be_decoded_does_not_stop_a_conversion_that_can_do_without(tmp_path):
    run = train(MODELS["qwen2"], tmp_path, **KINDS["LoRA on the head"])
    edit_json(run.base / "config.json", quantization_config={"quant_method": "awq"})
    assert lora_bridge.convert(run.adapter, to="peft").tensors.keys() == load_file(run.adapter / WEIGHTS).keys()


@pytest.mark.parametrize("to", ["peft", "megatron", "vllm"])
def test_a_tower_that_was_never_trained_is_dropped(to, tmp_path):
    run = train(CONFIGS["qwen3_5_vl"], tmp_path, target_modules=["q_proj", "qkv"], frozen=["visual"])
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to=to)
    assert "dropped visual" in " ".join(done.notes) and done.kept != "lossy"
    assert "visual" not in str(lora_bridge.open_adapter(done.path).describe()["modules"])


@pytest.mark.parametrize("kind", ["saved head", "tokens", "lora_bias", "DoRA"])
def test_diff_sees_an_edit(kind, tmp_path):
    run = train(MODELS["qwen2"], tmp_path, **KINDS[kind])
    (other,) = lora_bridge.open_adapter(run.adapter).describe()["other"][-1:]
    tensors = load_file(run.adapter / WEIGHTS)
    changed = save_adapter(
        tmp_path / "changed", tensors | {other["name"]: 2 * tensors[other["name"]]}, read_json(run.adapter / CONFIG)
    )
    (module,) = lora_bridge.diff(run.adapter, changed).modules
    assert module.error == pytest.approx(0.5)


@pytest.mark.parametrize("kind", ["saved head", "tokens", "lora_bias", "DoRA"])
def test_a_raw_state_dict_is_as_good_as_pefts_save(kind, tmp_path):
    run = train(MODELS["qwen2"], tmp_path, **KINDS[kind])
    model = peft.PeftModel.from_pretrained(run.base_as_trained(), run.adapter, is_trainable=True)
    raw = {name: value for name, value in model.named_parameters() if value.requires_grad}
    source = save_adapter(tmp_path / "raw", {k: v.detach() for k, v in raw.items()}, read_json(run.adapter / CONFIG))
    run.assert_adapter(lora_bridge.convert(source, tmp_path / "back", to="peft").path)
    run.assert_merged(lora_bridge.merge(source, tmp_path / "merged").path)


@pytest.mark.parametrize(
    ("kind", "bend", "fields", "message"),
    [
        ("saved head", lambda t: {k: v[:, 1:] if "lm_head" in k else v for k, v in t.items()}, {}, "has shape"),
        ("added tokens", lambda t: {k: v[1:] if "lm_head" in k else v for k, v in t.items()}, {}, "has shape"),
        ("added tokens", lambda t: without(t, "lm_head"), {}, "lacks lm_head's rows"),
        ("tokens", dict, {"trainable_token_indices": [1]}, "trainable_token_indices"),
        ("tokens", dict, {"trainable_token_indices": [1, 70]}, "lacks embed_tokens's rows"),
        ("DoRA", lambda t: without(t, "q_proj.lora_mag"), {}, "magnitude or a pair, but not both"),
        ("PiSSA", dict, {"init_lora_weights": "pissa_niter_4"}, "at random"),
        ("PiSSA", dict, {"init_lora_weights": "corda"}, "by training data"),
        ("PiSSA", dict, {"init_lora_weights": True, "alora_invocation_tokens": [3]}, "activated LoRA"),
        ("classifier", dict, {"task_type": None}, "task_type"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(kind, bend, fields, message, tmp_path):
    run = train(MODELS["qwen2"], tmp_path, **KINDS[kind])
    save_adapter(run.adapter, bend(load_file(run.adapter / WEIGHTS)), read_json(run.adapter / CONFIG) | fields)
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.merge(run.adapter, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_a_bias_that_the_model_lacks_is_refused_and_so_are_two_replacements(tmp_path):
    run = train(MODELS["qwen2"], tmp_path, lora_bias=True, modules_to_save=["lm_head"])
    with pytest.raises(LoraBridgeError, match=r"(?s)has no model.layers.0.self_attn.o_proj.bias.*several adapters"):
        lora_bridge.merge([run.adapter, run.adapter], tmp_path / "merged")


def test_a_second_merge_is_refused_in_any_format(tmp_path):
    run = train(MODELS["qwen2_moe"], tmp_path)
    other = train(MODELS["qwen2_moe"], tmp_path / "other", lora_alpha=7).adapter
    shards = lora_bridge.convert(run.adapter, tmp_path / "shards", to="megatron", tp=2, rank=8).path
    once = lora_bridge.merge(run.adapter, tmp_path / "once")
    both = lora_bridge.merge(other, tmp_path / "both", model=once.path)
    assert not once.notes and not both.notes
    for use in (
        lambda: lora_bridge.merge(shards, tmp_path / "twice", model=both.path),
        lambda: lora_bridge.convert(shards, to="vllm", model=both.path),
        lambda: refit.WeightStream(both.path, shards),
    ):
        with pytest.raises(LoraBridgeError, match=r"(?s)count twice.*already-merged"):
            use()
    assert not lora_bridge.check(shards, model=both.path).ok
    twice = lora_bridge.merge(shards, tmp_path / "twice", model=once.path, allow=["already-merged"]).path
    before, first, second = map(load_checkpoint, (run.base, once.path, twice))
    torch.testing.assert_close({key: 2 * first[key] - before[key] for key in before}, second)
    undone = lora_bridge.combine(shards, tmp_path / "minus", to="peft", weights=[-1], model=once.path).path
    torch.testing.assert_close(load_checkpoint(lora_bridge.merge(undone, tmp_path / "undone").path), before)


def test_a_split_serves_what_the_server_can_and_loses_nothing(tmp_path, cli):
    settings = {"target_modules": "all-linear", "modules_to_save": ["lm_head"], "tokens": 72}
    run = train(MODELS["qwen2_moe-tied"], tmp_path, **settings)
    command = ("convert", run.adapter, tmp_path / "served", "--to", "vllm")
    assert "--merge-rest FOLDER" in cli(*command).err
    done = cli(*command, "--merge-rest", tmp_path / "rest")
    assert f"vllm serve {tmp_path / 'rest'} " in done.out and "kept: same update" in done.out
    assert lora_bridge.check(tmp_path / "served", consumer="vllm").verdict == "applied"
    run.assert_merged(lora_bridge.merge(tmp_path / "served", tmp_path / "whole").path)
    before, after = load_checkpoint(run.base), load_checkpoint(tmp_path / "rest")
    assert all(after[key].equal(before[key]) for key in before if "_proj" in key)


# Each field of LoraConfig, with a value other than its default.
HANDLED = {
    "r": 2,
    "lora_alpha": 11,
    "target_modules": r".*\.1\..*o_proj",
    "exclude_modules": ["o_proj"],
    "lora_dropout": 0.5,
    "fan_in_fan_out": True,
    "use_rslora": True,
    "layers_to_transform": [1],
    "rank_pattern": {"q_proj": 1},
    "alpha_pattern": {"q_proj": 1},
    "target_parameters": ["experts.down_proj"],
    "velora_config": {"num_groups": 4},
    "monteclora_config": {},
}
REFUSED = {
    "alora_invocation_tokens": [3],
    "arrow_config": {"top_k": 2},
    "kasa_config": {"beta": 1},
    "use_bdlora": {"nblocks": 2},
    "use_qalora": True,
    "layer_replication": [[0, 2], [1, 2]],
}
# Each of these is read only under a setting that is refused.
OF_THE_REFUSED = {"qalora_group_size": None, "loftq_config": "loftq", "corda_config": "corda"}
OF_THE_REFUSED |= {"astra_config": "astra", "lora_ga_config": "lora_ga"}
# These say where the adapter is from, how it was started or how it is run, and change no weight.
WITHOUT_EFFECT = {"peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"}
WITHOUT_EFFECT |= {"megatron_config", "megatron_core", "runtime_config", "eva_config"}


def test_every_field_of_pefts_config_is_handled_or_refused():
    of_kinds = {field for settings in KINDS.values() for field in settings}
    known = {*of_kinds, *HANDLED, "layers_pattern", *REFUSED, *OF_THE_REFUSED, *WITHOUT_EFFECT}
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} - known == set()


@pytest.mark.parametrize("field", HANDLED)
def test_a_handled_field_merges_to_the_trained_logits(field, tmp_path):
    more = {"layers_pattern": "layers"} if field == "layers_to_transform" else {}
    value = peft.MontecloraConfig() if field == "monteclora_config" else HANDLED[field]
    run = train(MODELS["qwen2_moe"], tmp_path, **{field: value}, **more)
    run.assert_merged(lora_bridge.merge(run.adapter, tmp_path / "merged").path)


def test_the_refused_fields_are_named(tmp_path):
    run = train(MODELS["qwen2"], tmp_path)
    inits = [("init_lora_weights", init) for init in OF_THE_REFUSED.values() if init]
    for field, value in (*REFUSED.items(), *inits):
        before = read_json(run.adapter / CONFIG)[field]
        edit_json(run.adapter / CONFIG, **{field: value})
        with pytest.raises(LoraBridgeError, match=field):
            lora_bridge.merge(run.adapter, tmp_path / "merged")
        edit_json(run.adapter / CONFIG, **{field: before})


def test_a_dtype_keeps_the_update_that_bfloat16_loses(tmp_path):
    run = train(MODELS["qwen2"], tmp_path)
    run.load(run.base, dtype=torch.bfloat16)[0].save_pretrained(tmp_path / "narrow")
    edit_json(run.adapter / CONFIG, lora_alpha=0.05)
    rounded = lora_bridge.merge(run.adapter, tmp_path / "rounded", model=tmp_path / "narrow", rounding="nearest")
    assert rounded.share_kept < 0.9 and "rounding keeps" in rounded.notes[0]
    wide = lora_bridge.merge(run.adapter, tmp_path / "wide", model=tmp_path / "narrow", dtype="fp32")
    assert wide.lost < 1e-3 and not wide.notes
    assert run.load(wide.path, dtype="auto")[0].dtype == torch.float32
    assert {value.dtype for value in load_checkpoint(wide.path).values()} == {torch.float32}
