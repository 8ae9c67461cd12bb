"""ART 0.5.23's real loader, handlers, LoRA modules and publisher, with a forward pass where a CPU allows one."""

import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import art_backend, art_trainer, peft_loader, ranks, tiny_models
from tests.support import (
    CONFIG,
    WEIGHTS,
    assert_identical,
    assert_same_update,
    case,
    edit_json,
    packed_by_expert,
    read_json,
    renamed,
    save_adapter,
    without,
)

pytestmark = pytest.mark.suite("bridge")

IDS = torch.tensor(tiny_models.TOKENS)
NEWEST = {"to": "art", "art_version": "0.5.23"}
GATES = r"in_proj_[ab]\."  # ART has no LoRA for them
RANK = 3
TINKER = {"qwen_parameterization": "tinker_v1"}
SHARED_OUTER = {"expert": "shared_outer", "shared_outer_kernel": False}


def source_of(name, folder, dense=False, **fields):
    """A PEFT adapter of all that ART can train, and its base, whose folder has what ART looks up."""
    found, base = case(name), folder / "base"
    config, tensors = read_json(found.base / "config.json"), without(found.tensors, GATES)
    if dense:
        config, tensors = config | {"enable_moe_block": False}, without(tensors, "experts")
        fields["target_parameters"] = None
    base.mkdir(parents=True)
    (base / "config.json").write_text(json.dumps(config))
    model = tiny_models.build(base)
    if name.startswith("gemma4"):
        norms = {key: value for key, value in model.state_dict().items() if "pre_feedforward" in key}
        save_file(norms, base / "norms.safetensors")
        index = {"weight_map": dict.fromkeys(norms, "norms.safetensors")}
        (base / "model.safetensors.index.json").write_text(json.dumps(index))
    return save_adapter(folder / "source", tensors, found.config | fields, base), model


def assert_pefts_logits(results, model, folder):
    expected = tiny_models.logits(peft_loader.load(model, folder, strict=False))
    assert all((logits - expected).abs().max() < 1e-4 for logits in results)
    assert (tiny_models.logits(model) - expected).abs().max() > 0.05


def as_peft(source, folder):
    return lora_bridge.convert(source, folder, to="peft").path


def train(trainer):
    """New values in every factor, which are the same on every rank."""
    for module in trainer.loras:
        for name, factor in (("A", module.A_T), ("B", module.B_T)):
            factor.data.copy_(0.08 * tiny_models.seeded(module.adapter_model_prefix + name, factor.shape))
    trainer.handler.zero_internal_padding_params(trainer.chunks)


def config_of(folder):
    """That of an adapter to start from, which ART copies forward, with fields that no longer hold."""
    stale = {"use_rslora": True, "lora_bridge": {"format": "art", "version": 1, "row_order": "hf"}}
    named = {"base_model_name_or_path": str(folder / "base"), "target_modules": ["q_proj"]}
    return named | stale | {"r": RANK, "lora_alpha": 32}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_5_moe_vl-all", {}),
        ("qwen3_5_moe_vl-all", {"tp": 2, "ep": 2}),
        ("qwen3_5_moe-all", {"tp": 2, "etp": 2}),
        ("qwen3_5_vl-all", {"pp": 2}),
        ("qwen3_moe-all", {"tp": 2, "ep": 2}),
        ("qwen3_moe-down", {}),
        ("qwen3-all", {}),
        ("llama-all", {"tp": 2}),
    ],
    ids=str,
)
def test_art_computes_pefts_logits_from_our_file_and_from_a_live_load(name, layout, tmp_path):
    source, model = source_of(name, tmp_path)
    done = lora_bridge.convert(source, art_backend.first_step(tmp_path), to="art", **layout)
    assert lora_bridge.check(done.path, consumer="art").verdict == "applied"
    (start,) = ranks.launch(art_backend.start_of, 1, tmp_path)
    (setting,) = re.findall(r"lora_config=(\{.*\})", done.next_step)

    def run():
        trainer = art_trainer.build(model, json.loads(setting)["rank"], **layout)
        lora_bridge.load_into_megatron(trainer.chunks, source)
        live = trainer.logits(IDS)
        train(trainer)
        trainer.load(start)
        trainer.save(tmp_path / "saved", done.config)
        if gathered := lora_bridge.from_megatron(trainer.chunks):
            as_peft(gathered, tmp_path / "gathered")
        return live, trainer.logits(IDS)

    results = [logits for both in ranks.launch(run, 2 if layout else 1, timeout=120) for logits in both]
    for folder in (source, tmp_path / "gathered", as_peft(tmp_path / "saved", tmp_path / "back")):
        assert_pefts_logits(results, model, folder)
    if name.endswith("-all"):
        assert_identical(load_file(tmp_path / "saved" / WEIGHTS), load_file(done.path / WEIGHTS))
    if name.startswith("qwen3_5_moe"):
        assert sum(".shared_expert." in key for key in load_file(done.path / WEIGHTS)) == 12


@pytest.mark.parametrize(
    ("name", "lora_layout"),
    [
        ("qwen3_5-all", {}),
        ("qwen3_5_moe-all", {}),
        ("qwen3_5_moe-all", TINKER),
        ("qwen3_5_moe-all", TINKER | SHARED_OUTER),
        ("qwen3_moe-all", {}),
    ],
    ids=str,
)
def test_all_that_art_saves_means_what_it_trained(name, lora_layout, tmp_path):
    _, model = source_of(name, tmp_path)

    def run():
        trainer = art_trainer.build(model, RANK, lora_layout)
        train(trainer)
        trainer.save(tmp_path / "served", config_of(tmp_path))
        trainer.save_checkpoint(tmp_path / "checkpoint", config_of(tmp_path))
        as_peft(lora_bridge.from_megatron(trainer.chunks, model=tmp_path / "base"), tmp_path / "gathered")
        trained = trainer.logits(IDS)
        for module in trainer.loras:
            module.reset_lora_parameters()
        lora_bridge.load_into_megatron(trainer.chunks, tmp_path / "served")
        loaded = trainer.logits(IDS)
        assert trainer.load(tmp_path / "served") == set()
        return trained, loaded, trainer.logits(IDS)

    (results,) = ranks.launch(run, 1)
    for saved in ("served", "checkpoint", "gathered"):
        assert_pefts_logits(results, model, as_peft(tmp_path / saved, tmp_path / f"{saved}-peft"))
    report = lora_bridge.check(tmp_path / "served", consumer="art", art_version="0.5.23")
    assert report.verdict == "applied"
    assert f"""ART's model must have lora_config={{"rank": {RANK}}}""" in report.notes


@pytest.mark.parametrize(
    ("name", "dense"), [("gpt_oss-all", False), ("gemma4-all", False), ("gemma4_vl-all", False), ("gemma4-all", True)]
)
def test_padded_and_renamed_families(name, dense, tmp_path, monkeypatch):
    source, model = source_of(name, tmp_path, dense)
    expected = peft_loader.updates(tmp_path / "base", source)
    done = lora_bridge.convert(source, tmp_path / "art", **NEWEST)
    assert lora_bridge.check(done.path, consumer="art", art_version="0.5.23").verdict == "applied"
    is_scaled = name.startswith("gemma4") and not dense

    def run():
        trainer = art_trainer.build_skeleton(model, RANK)
        assert trainer.load(done.path) == set()
        trainer.save(tmp_path / "served", done.config)
        trainer.save_checkpoint(tmp_path / "checkpoint", done.config)
        return art_trainer.updates(trainer, model)

    assert_same_update(ranks.launch(run, 1)[0], expected)
    torch.testing.assert_close(load_file(tmp_path / "served" / WEIGHTS), load_file(done.path / WEIGHTS))
    saves = [tmp_path / "served", tmp_path / "checkpoint"]
    if is_scaled:
        with pytest.raises(LoraBridgeError, match="materialize_lora"):
            lora_bridge.open_adapter(saves.pop())
        by_name = art_trainer.registry._SPECS_BY_MODEL  # the names on the Hub that ART knows
        monkeypatch.setitem(by_name, str(tmp_path / "base"), art_trainer.support(model.config.get_text_config()))
        art_trainer.checkpoint.materialize_lora(tmp_path / "checkpoint", tmp_path / "exported")
        saves.append(tmp_path / "exported")
    for saved in saves:
        assert_same_update(peft_loader.updates(tmp_path / "base", as_peft(saved, f"{saved}-peft")), expected)
        tensors, _ = lora_bridge.megatron_to_peft(load_file(saved / WEIGHTS), read_json(saved / CONFIG))
        torch.testing.assert_close(tensors, load_file(f"{saved}-peft/{WEIGHTS}"))


def test_the_rows_that_0_5_20_loses_are_noticed(tmp_path, monkeypatch):
    """An imitation of that release: 0.5.23 with the one call that differs put back."""
    source, model = source_of("gpt_oss-all", tmp_path)
    done = lora_bridge.convert(source, tmp_path / "art", to="art")
    handlers = sys.modules[type(art_trainer.handler_of(model.config)).__module__]

    def trim(tensor, **sizes):
        return handlers._trim_gpt_oss_gate_up_dim0(tensor.T, **sizes).T

    def run():
        trainer = art_trainer.build_skeleton(model, RANK)
        trainer.load(done.path)
        trainer.save(tmp_path / "served", done.config)

    monkeypatch.setattr(handlers, "_trim_gpt_oss_interleaved_gate_up_last", trim)
    ranks.launch(run, 1)
    with pytest.raises(LoraBridgeError, match="rows of zeros"):
        as_peft(tmp_path / "served", tmp_path / "out")
    edit_json(tmp_path / "served" / CONFIG, art_lora_format=None)
    assert not lora_bridge.diff(tmp_path / "served", source).same


def test_live_modules_with_padding(tmp_path):
    source, model = source_of("gpt_oss-all", tmp_path)
    scaled, gemma = source_of("gemma4-all", tmp_path / "gemma")

    def run():
        with pytest.raises(LoraBridgeError, match="Go through a file"):
            lora_bridge.load_into_megatron(art_trainer.build_skeleton(gemma, RANK).chunks, scaled)
        trainer = art_trainer.build_skeleton(model, RANK)
        assert lora_bridge.load_into_megatron(trainer.chunks, source).unfilled == ()
        modules = torch.nn.ModuleList(trainer.loras)  # a skeleton is no whole model
        as_peft(lora_bridge.from_megatron([modules], model=tmp_path / "base"), tmp_path / "gathered")
        return art_trainer.updates(trainer, model)

    expected = peft_loader.updates(tmp_path / "base", source)
    assert_same_update(ranks.launch(run, 1)[0], expected)
    assert_same_update(peft_loader.updates(tmp_path / "base", tmp_path / "gathered"), expected)


def test_the_live_calls_follow_the_chosen_slot(tmp_path):
    source, model = source_of("qwen3_moe-all", tmp_path)
    lora, attention = art_trainer.lora, without(load_file(source / WEIGHTS), "experts")
    other = save_adapter(tmp_path / "other", attention, read_json(source / CONFIG) | {"target_parameters": None})

    def run():
        trainer, slot = art_trainer.build(model, 1), lora.LoRASlotRef("checkpoint", "student")
        noise = {key: torch.ones_like(value) for key, value in attention.items()}
        lora.load_lora_slot_into_model(trainer.chunks, slot, noise, alpha=7, requires_grad=True)
        with pytest.raises(LoraBridgeError, match="use_lora_slot"):
            lora_bridge.from_megatron(trainer.chunks, model=tmp_path / "base")
        with lora.use_lora_slot(slot):
            assert lora_bridge.load_into_megatron(trainer.chunks, other).unfilled == ()
            as_peft(lora_bridge.from_megatron(trainer.chunks), tmp_path / "gathered")
            return trainer.logits(IDS)

    results = ranks.launch(run, 1)
    assert_pefts_logits(results, model, other)
    assert_pefts_logits(results, model, tmp_path / "gathered")


def test_live_experts_that_ep_does_not_divide(tmp_path):
    source, _ = source_of("qwen3_moe-experts-peft0.19.1-tf5.6.2", tmp_path)
    done = lora_bridge.convert(source, tmp_path / "art", **NEWEST)
    layout = art_trainer.expert_parallel.ExpertParallelLayout.build(4, 3)

    def run():
        art_trainer.parallel_state.initialize_model_parallel(expert_model_parallel_size=3)
        whole, modules = load_file(done.path / WEIGHTS), torch.nn.ModuleList()
        for key in (key for key in whole if ".experts.0." in key and "lora_A" in key):
            name = key.removesuffix(".lora_A.weight").replace(".experts.0.", ".experts.{expert}.")
            sizes = whole[key].shape[1], whole[key.replace("lora_A", "lora_B")].shape[0], done.config["r"]
            modules.append(art_trainer.lora.LoRA(name, *sizes, 32, torch.float32, "cpu", layout.slots_per_rank))
            own = layout.local_logical_experts(torch.distributed.get_rank())
            modules[-1].bind_expert_layout(own, layout.physical_to_logical)
        lora_bridge.load_into_megatron([modules], source)
        if gathered := lora_bridge.from_megatron([modules]):
            assert lora_bridge.diff(gathered, source).same
        state = {key: value for module in modules for key, value in module.sharded_lora_state_dict().items()}
        torch.testing.assert_close(state, {key: whole[key] for key in state})
        return set(state)

    assert set().union(*ranks.launch(run, 3)) == load_file(done.path / WEIGHTS).keys()


def art_outcome(model, base, folder):
    """What ART's trainer makes of a folder, held against what PEFT makes of our reading of it."""
    meant = lora_bridge.convert(folder, f"{folder}-meant", to="peft", model=base).path
    is_skeleton = model.config.model_type.startswith(("gpt_oss", "gemma4"))
    trainer = (art_trainer.build_skeleton if is_skeleton else art_trainer.build)(model, RANK)
    try:
        unused = trainer.load(folder)
    except (KeyError, ValueError, RuntimeError, OSError):
        return "refused"
    logits = peft_loader.logits_with(base, art_trainer.updates(trainer, model)) if is_skeleton else trainer.logits(IDS)
    if (logits - tiny_models.logits(peft_loader.load(model, meant, strict=False))).abs().max() < 1e-4:
        return "applied"
    return "dropped" if unused else "misread"


def folders_for(name, tmp_path):
    """A base, and for some adapters of it what ART should do."""
    source, model = source_of(name, tmp_path, lora_alpha=32)
    tensors, config = load_file(source / WEIGHTS), read_json(source / CONFIG)

    def saved(label, tensors, **fields):
        return save_adapter(tmp_path / label, tensors, config | fields)

    def converted(label, **options):
        return lora_bridge.convert(source, tmp_path / label, **options).path

    if name == "qwen3_moe-all":
        per_expert = load_file(converted("art", **NEWEST) / WEIGHTS)
        some = case("qwen3_moe-some_experts-peft0.18.1-tf4.57.6")
        return model, [
            (source, "dropped"),
            (converted("vllm", to="vllm"), "applied"),
            (converted("alpha", **NEWEST, alpha=6), "misread"),
            (converted("plain shards", to="megatron"), "refused"),
            (saved("attention", without(per_expert, "experts")), "applied"),
            (saved("raw", renamed(per_expert, r"\.weight", ".default.weight")), "dropped"),
            (some.copy(tmp_path / "some", lora_alpha=32), "refused"),
        ]
    if name == "qwen3_5_moe_vl-all":
        older = case("qwen3_5_moe_vl-all-peft0.18.1-tf5.6.2")
        per_expert = load_file(converted("shards", to="megatron") / "adapter_model-01-of-01.safetensors")
        per_expert = {key: value for key, value in per_expert.items() if ".experts." in key}
        apart = {key: value + ("up_proj.lora_A" in key) for key, value in per_expert.items()}
        return model, [
            (source, "applied"),
            (case(name).copy(tmp_path / "gates", lora_alpha=32), "dropped"),
            (older.copy(tmp_path / "transposed", without(older.tensors, GATES), lora_alpha=32), "refused"),
            (saved("unsloth", packed_by_expert(tensors), lora_B_layout="grouped_by_expert"), "misread"),
            (saved("down", without(tensors, "base_layer"), target_parameters=["experts.down_proj"]), "refused"),
            (saved("per expert", per_expert), "applied"),
            (saved("apart", apart), "refused"),
        ]
    if name == "gpt_oss-all":
        return model, [(source, "applied"), (saved("no base", tensors, base_model_name_or_path=None), "refused")]
    return model, [(source, "dropped"), (converted("art", **NEWEST), "applied")]


@pytest.mark.parametrize("name", ["qwen3_moe-all", "qwen3_5_moe_vl-all", "gpt_oss-all", "gemma4-all"])
def test_the_verdict_is_what_art_does(name, tmp_path):
    model, folders = folders_for(name, tmp_path)
    base = tmp_path / "base"
    outcomes = ranks.launch(lambda: [art_outcome(model, base, folder) for folder, _ in folders], 1)[0]
    for (folder, expected), outcome in zip(folders, outcomes, strict=True):
        verdict = lora_bridge.check(folder, consumer="art", art_version="0.5.23", model=base).verdict
        assert verdict == outcome == expected, folder.name


def test_a_changed_copy_of_the_keys_is_refused(tmp_path):
    source, _ = source_of("gemma4-all", tmp_path)
    done = lora_bridge.convert(source, tmp_path / "art", **NEWEST)
    tensors = load_file(done.path / WEIGHTS)
    tensors["base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight"] += 1
    with pytest.raises(LoraBridgeError, match="is no copy of k_proj"):
        as_peft(save_adapter(tmp_path / "changed", tensors, done.config), tmp_path / "out")
    edit_json(tmp_path / "changed" / CONFIG, art_lora_format="art-trainer-rank-v9")
    with pytest.raises(LoraBridgeError, match="which is not known"):
        lora_bridge.open_adapter(tmp_path / "changed")


def test_a_step_is_read_at_the_alpha_that_trained_it(tmp_path):
    source, model = source_of("qwen3-all", tmp_path, lora_alpha=16)

    def run():
        trainer = art_trainer.build(model, RANK)
        trainer.load(source)
        trainer.save(tmp_path / "run" / "checkpoints" / "0001", read_json(source / CONFIG))
        return trainer.logits(IDS)

    assert_pefts_logits(ranks.launch(run, 1), model, as_peft(tmp_path / "run", tmp_path / "back"))
