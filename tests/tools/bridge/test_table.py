"""The shipped table, held against the installed Bridge's own models."""

import pytest
import torch
from msgspec.structs import replace

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.megatron.model_types import WITHOUT_EXPERTS, table
from tests.fixtures import make_bridge
from tests.judges import bridge_lora, bridge_model, bridge_registry, megatron_model, ranks
from tests.judges.bridge_configs import WITHOUT_TP
from tests.surveys import bridge_probe, bridge_proof
from tests.surveys.bridge_proof import RELEASE
from tests.zoo import judging

# isort: split
from megatron.bridge.models.conversion.param_mapping import GatedMLPMapping

pytestmark = pytest.mark.suite("bridge")

REGISTERED = {one.model_type: one for one in reversed(bridge_registry.registrations())}
PROVED = sorted(name for name in REGISTERED if name in table() and table()[name].releases.get(RELEASE) == "proved")


def configs_of(name):
    bridge_registry.load(REGISTERED[name].module)
    return bridge_registry.configs_of(REGISTERED[name])


@pytest.mark.parametrize("name", PROVED)
@pytest.mark.sweep("gemma4_text")
def test_both_ways_and_with_the_experts_alone(name, tmp_path):
    config = configs_of(name)[0]
    bridge_proof.prove(config, tmp_path / "all", tp=1 if name in WITHOUT_TP else 2)
    if "experts_out" in table()[name].matrices:
        bridge_proof.prove(config, tmp_path / "experts", only_experts=True)


@pytest.mark.parametrize("name", PROVED)
@pytest.mark.sweep
def test_a_probe_at_other_sizes_gives_the_rules_of_the_table(name, tmp_path):
    row, has_experts = ranks.launch(bridge_probe.probe, 1, configs_of(name)[-1], tmp_path)[0]
    shipped = (not has_experts and table().get(name + WITHOUT_EXPERTS)) or table()[name]
    found = {kind: rule for kind, rule in row.matrices.items() if rule}
    assert found and bridge_probe.united(found, shipped.matrices) == shipped.matrices


@pytest.mark.parametrize(
    ("name", "kind", "change"),
    [
        ("qwen3_moe", "experts_in gate up", {"parts": ("up", "gate")}),
        ("qwen3_moe", "qkv k q v", {"by_group": False}),
        ("muse_glimmer", "qkv k q q_gate v", {"parts": ("q_gate", "q", "k", "v")}),
        ("exaone4", "attention_out", {"fault": None}),
    ],
)
def test_a_wrong_rule_fails_the_proof(name, kind, change, tmp_path, monkeypatch):
    monkeypatch.setitem(table()[name].matrices, kind, replace(table()[name].matrices[kind], **change))
    with pytest.raises(AssertionError, match="resumed"):
        bridge_proof.prove(configs_of(name)[0], tmp_path)


def test_a_mapping_that_does_more_than_move_values_gives_no_rule(tmp_path, monkeypatch):
    convert = GatedMLPMapping.hf_to_megatron
    monkeypatch.setattr(GatedMLPMapping, "hf_to_megatron", lambda *arguments: convert(*arguments) * 1.5)
    row, _ = ranks.launch(bridge_probe.probe, 1, configs_of("qwen3")[0], tmp_path)[0]
    assert [kind for kind, rule in row.matrices.items() if rule is None] == ["mlp_in gate up"]


def test_a_module_with_a_norm_after_it_goes_in_only_merged(tmp_path):
    trained = judging.train(configs_of("exaone4")[0], tmp_path)
    options = {"to": "megatron-bridge", "model": trained.base, "exclude": ["lm_head"]}
    with pytest.raises(LoraBridgeError, match=r"(?s)o_proj.*after a norm.*merge_rest"):
        lora_bridge.convert(trained.adapter, tmp_path / "start", **options)
    done = lora_bridge.convert(trained.adapter, tmp_path / "new/start", merge_rest=tmp_path / "new/base", **options)
    merged = lora_bridge.merge(trained.adapter, tmp_path / "merged", model=trained.base, exclude=["lm_head"]).path

    def run():
        chunks = bridge_lora.apply(bridge_model.Recipe(trained.base).build(), dim=8)
        with pytest.raises(LoraBridgeError, match="after a norm"):
            lora_bridge.load_into_megatron(
                chunks, lora_bridge.open_adapter(trained.adapter, model=trained.base, exclude=["lm_head"])
            )
        return megatron_model.logits(bridge_proof.build(tmp_path / "new", done.next_step), bridge_probe.IDS).detach()

    expected = judging.load(trained.model, merged)(bridge_probe.IDS).logits
    assert (ranks.launch(run, 1)[0] - expected).abs().max() < 1e-4


def test_a_run_with_bridges_default_targets_comes_out_only_without_those_modules(tmp_path):
    bridge_probe.save_base(bridge_probe.build(configs_of("exaone4")[0]), tmp_path / "base")

    @torch.no_grad()
    def run():
        chunks = bridge_lora.apply(bridge_model.Recipe(tmp_path / "base").build(), dim=4)
        make_bridge.fill(chunks)
        bridge_lora.save(chunks, tmp_path / "run")
        with pytest.raises(LoraBridgeError, match="after a norm"):
            lora_bridge.from_megatron(chunks, model=tmp_path / "base")

    ranks.launch(run, 1)
    with pytest.raises(LoraBridgeError, match=r'(?s)after a norm.*exclude=\["linear_fc2"\]'):
        lora_bridge.open_adapter(tmp_path / "run")
    rest = lora_bridge.convert(tmp_path / "run", to="peft", exclude=["linear_proj", "linear_fc2"])
    assert {key.split(".")[-3] for key in rest.tensors} == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
