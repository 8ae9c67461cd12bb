"""Adapters that are more than pairs on the language model, as PEFT trains them, in vLLM's engine."""

import peft
import pytest
import torch

import lora_bridge
from tests.judges import tiny_models
from tests.judges.peft_training import train
from tests.judges.vllm_bases import PROMPT
from tests.judges.vllm_engine import Engine, lora_flags, parse

pytestmark = pytest.mark.suite("vllm")

TOLERANCE = 1e-4


def trained(family, folder, **settings):
    """The run, and PEFT's model of it."""
    run = train(tiny_models.CONFIGS[family], folder, **settings)
    model = peft.PeftModel.from_pretrained(run.base_as_trained(), run.adapter).eval()
    torch.testing.assert_close(run.logits_of(model), run.logits, atol=1e-5, rtol=0)
    return run, model


def test_a_split_and_pissa_give_pefts_log_probabilities(tmp_path):
    run, expected = trained("qwen3_moe", tmp_path, target_modules="all-linear")
    assert lora_bridge.check(run.adapter, consumer="vllm").verdict != "applied"
    split = lora_bridge.convert(run.adapter, tmp_path / "split", to="vllm", merge_rest=tmp_path / "new base")
    new_base = parse(split.next_step).model_tag
    assert new_base == str(tmp_path / "new base")

    # PiSSA is trained on the new base, so that one engine serves both.
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=["q_proj", "o_proj"], init_lora_weights="pissa")
    pissa = peft.get_peft_model(run.load(new_base)[0], config).eval()
    for name, parameter in pissa.named_parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * tiny_models.seeded(name, parameter.shape)
    pissa.save_pretrained(tmp_path / "pissa")
    plain = lora_bridge.convert(tmp_path / "pissa", tmp_path / "plain", to="vllm")
    assert plain.config["r"] == 6
    assert lora_flags(plain.next_step) == lora_flags(split.next_step)

    with Engine(new_base, **lora_flags(split.next_step)) as engine:
        scores = [engine.score(PROMPT, engine.load(done.path)) for done in (split, plain)]
    for served, model in zip(scores, (expected, pissa), strict=True):
        print(f"error {served.distance(model):.1e}")
        assert served.distance(model) < TOLERANCE
        assert served.distance(run.load(new_base)[0]) > 100 * TOLERANCE
    # Without the router, the same adapter is another model.
    without_router = peft.PeftModel.from_pretrained(run.base_as_trained(), run.adapter)
    for name, parameter in without_router.named_parameters():
        if ".mlp.gate.lora_B" in name:
            parameter.data.zero_()
    assert scores[0].distance(without_router) > 100 * TOLERANCE
