"""verl builds its LoRA from the overrides that we print, and loads our checkpoint, on the Bridge that it pins."""

import shlex

import pytest

import lora_bridge
from tests.judges import megatron_model, ranks, tiny_models, verl_engine
from tests.tools.bridge.test_families import IDS, adapted, assert_logits

pytestmark = pytest.mark.suite("verl")

QUERIES_AND_VALUES = {"target_modules": ["q_proj", "v_proj"]}


@pytest.mark.parametrize(
    ("name", "lora", "layout", "expected"),
    [
        ("qwen3_moe", QUERIES_AND_VALUES, {}, {"type": "canonical_lora"}),
        ("qwen3_5_moe", {}, {"tp": 2, "ep": 2}, {"type": "lora", "normalize_moe_lora": True}),
        ("deepseek_v3", {}, {"ep": 2}, {"share_expert_adapters": False}),
        ("qwen3", {"lora_dropout": 0.1}, {"tp": 2}, {"dropout": 0.1}),
    ],
    ids=str,
)
def test_verl_starts_from_the_whole_adapter(name, lora, layout, expected, tmp_path):
    logits = adapted(name, tmp_path, **lora)
    done = lora_bridge.convert(tmp_path / "adapter", tmp_path / "start", to="verl", **layout)
    assert lora_bridge.check(done.path, consumer="verl").verdict == "applied"
    overrides = (done.path / "verl_overrides.txt").read_text()
    config = verl_engine.config_with(f"actor_rollout_ref.model.path={shlex.quote(str(tmp_path / 'base'))} {overrides}")
    assert {key: config.model.lora[key] for key in expected} == expected

    def run():
        return megatron_model.logits(verl_engine.build(config), IDS).detach()

    assert_logits(ranks.launch(run, 2 if layout else 1)[0], logits, tiny_models.build(tmp_path / "base"))


def test_what_verl_cannot_train_goes_into_the_base_that_it_is_given(tmp_path):
    logits = adapted("qwen3_5_moe", tmp_path, target_modules=["o_proj", "shared_expert_gate"], target_parameters=None)
    done = lora_bridge.convert(tmp_path / "adapter", tmp_path / "start", to="verl", merge_rest=tmp_path / "new")
    config = verl_engine.config_with(done.next_step)
    (found,) = ranks.launch(lambda: megatron_model.logits(verl_engine.build(config), IDS).detach(), 1)
    assert_logits(found, logits, tiny_models.build(tmp_path / "base"))


@pytest.mark.parametrize("folder", ["a b", "it's", 'a "b"', "${oc.env:HOME}", "a\\${b}\\", "$(a),[b]=c", "é"])
def test_a_path_stays_text(folder, tmp_path):
    adapted("qwen3", tmp_path)
    done = lora_bridge.convert(tmp_path / "adapter", tmp_path / folder, to="verl")
    assert verl_engine.config_with(done.next_step).model.lora.adapter_path == f"{tmp_path}/{folder}/iter_0000001"
