"""Classifiers and reward models on vLLM's pooling runner, started as we print: its class scores must be PEFT's."""

import asyncio
import os
import shlex

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_bridge
from lora_bridge.tools.vllm.model_types import PROVED
from tests.judges import tiny_models, vllm_uploads
from tests.judges.peft_training import train
from tests.judges.vllm_engine import Engine, Refused, classifier_flags, lora_flags, parse
from tests.support import edit_json

pytestmark = pytest.mark.suite("vllm")

PROMPT = tiny_models.TOKENS[0]
TOLERANCE = 2e-4
CONFIGS = {config["model_type"]: config for config in tiny_models.CONFIGS.values()}
TYPES = [name for name in PROVED if PROVED[name].classifies] if os.environ.get("ALL_MODEL_TYPES") else ["qwen3"]


def classifier(model_type, folder, fields=None, **settings):
    config = CONFIGS[model_type] | {"pad_token_id": 0} | (fields or {})
    if "text_config" in config:
        config["text_config"] = config["text_config"] | {"pad_token_id": 0}
    run = train(config, folder, **{"task_type": "SEQ_CLS", "target_modules": ["o_proj", "q_proj"]} | settings)
    if model_type == "deepseek_v3":  # as it is published
        edit_json(run.base / "config.json", topk_method="noaux_tc", scoring_func="sigmoid")
    return run


def engine_of(done):
    return Engine(parse(done.next_step).model_tag, **classifier_flags(done.next_step))


def assert_scores(engine, folder, run):
    model = peft.PeftModel.from_pretrained(run.base_as_trained(), run.adapter).eval()
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0]
        for name, parameter in model.named_parameters():
            parameter *= "lora_B" not in name
        head_alone = model(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0]
    assert (expected - head_alone).abs().max() > 10 * TOLERANCE
    adapter = engine.load(folder)
    logits = engine.classify(PROMPT, adapter)
    print(f"error {(logits - expected).abs().max():.1e}")
    torch.testing.assert_close(logits, expected, atol=TOLERANCE, rtol=0)
    probabilities = expected.softmax(-1) if len(expected) > 1 else expected.sigmoid()
    torch.testing.assert_close(engine.classify(PROMPT, adapter, activation=True), probabilities, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("model_type", TYPES)
def test_a_classifier_as_peft_saves_it_and_as_we_export_it(model_type, tmp_path):
    run = classifier(model_type, tmp_path)
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to="vllm")
    assert (done.config["task_type"], done.config["modules_to_save"]) == ("SEQ_CLS", ["score"])
    report = lora_bridge.check(done.path, consumer="vllm")
    assert report.verdict == "applied" and "--runner pooling" in str(report.notes)
    with engine_of(done) as engine:
        assert_scores(engine, done.path, run)
        # PEFT also lists the heads of other models, and older releases do not know them all.
        assert lora_bridge.check(run.adapter, consumer="vllm", vllm_version="0.35.0").verdict == "refused"
        assert lora_bridge.check(run.adapter, consumer="vllm").verdict == "applied"
        assert_scores(engine, run.adapter, run)
        uploaded = asyncio.run(vllm_uploads.upload(engine, run.adapter, is_ours=True))
        assert torch.equal(engine.classify(PROMPT, uploaded), engine.classify(PROMPT, engine.load(done.path)))


def test_a_reward_model_with_trained_tokens_on_a_tied_base(tmp_path):
    run = classifier("llama", tmp_path, {"tie_word_embeddings": True}, labels=1, trainable_token_indices=PROMPT[-2:])
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to="vllm")
    assert lora_bridge.check(done.path, consumer="vllm").verdict == "applied"
    with engine_of(done) as engine:
        assert_scores(engine, done.path, run)


def test_a_split_serves_the_head_on_a_base_that_is_a_classifier(tmp_path):
    run = classifier("qwen3", tmp_path, tokens=72, modules_to_save=["norm"], save_embedding_layers=True)
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to="vllm", merge_rest=tmp_path / "new")
    assert parse(done.next_step).model_tag == str(tmp_path / "new")
    assert lora_bridge.check(done.path, consumer="vllm").verdict == "applied"
    with engine_of(done) as engine:
        assert_scores(engine, done.path, run)


def test_a_base_that_has_a_head_with_other_labels(tmp_path):
    run = classifier("qwen3", tmp_path)
    run.load(run.base, num_labels=2)[0].save_pretrained(tmp_path / "classifier")
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to="vllm", model=tmp_path / "classifier")
    with engine_of(done) as engine:
        assert_scores(engine, done.path, run)


def test_no_base_is_written_for_the_head_alone(tmp_path):
    run = classifier("qwen3", tmp_path)
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to="vllm", merge_rest=tmp_path / "new")
    assert not (tmp_path / "new").exists() and done.config["modules_to_save"] == ["score"]


def test_the_mending_command_keeps_a_head_that_is_under_a_state_dicts_keys(cli, tmp_path):
    run = classifier("qwen3", tmp_path)
    raw, weights = tmp_path / "raw", "adapter_model.safetensors"
    tensors = load_file(run.adapter / weights)
    head = tensors.pop("base_model.model.score.weight")
    tensors["base_model.model.score.modules_to_save.default.weight"] = head
    tensors["base_model.model.score.original_module.weight"] = torch.ones_like(head)
    raw.mkdir()
    save_file(tensors, raw / weights)
    (raw / "adapter_config.json").write_bytes((run.adapter / "adapter_config.json").read_bytes())
    edit_json(raw / "adapter_config.json", modules_to_save=["score"])
    report = lora_bridge.check(raw, consumer="vllm")
    assert report.verdict == "refused"
    printed = cli(*shlex.split(report.command)[1:]).out
    with Engine(run.base, **classifier_flags(printed[printed.index("vllm serve") :])) as engine:
        with pytest.raises(Refused):
            engine.load(raw)
        assert_scores(engine, tmp_path / "raw-vllm", run)


def test_a_token_classifier_is_refused(tmp_path):
    run = classifier("qwen3", tmp_path, task_type="TOKEN_CLS")
    edit_json(run.adapter / "adapter_config.json", modules_to_save=["score"])
    assert lora_bridge.check(run.adapter, consumer="vllm").verdict == "refused"
    with pytest.raises(lora_bridge.LoraBridgeError, match=r"score.*which vLLM cannot hold"):
        lora_bridge.convert(run.adapter, to="vllm")
    by_token = {"runner": "pooling", "convert": "classify", "pooler_config": {"task": "token_classify"}}
    engine = Engine(run.base, **lora_flags("--enable-lora"), **by_token, max_lora_cls_labels=3)
    with engine, pytest.raises(Refused, match="token_classify"):
        engine.load(run.adapter)


def test_sglang_takes_no_head(tmp_path):
    run = classifier("qwen3", tmp_path)
    assert lora_bridge.check(run.adapter, consumer="sglang").verdict != "applied"
    with pytest.raises(lora_bridge.LoraBridgeError, match=r"score.*which SGLang cannot hold"):
        lora_bridge.convert(run.adapter, to="sglang")


def test_a_type_whose_pooling_runner_was_not_run_is_unproved(tmp_path):
    config = tiny_models.CONFIGS["llama"] | {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}
    run = train(config | {"pad_token_id": 0}, tmp_path, task_type="SEQ_CLS")
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to="vllm")
    assert "no forward pass" in str(done.notes)
    assert lora_bridge.check(done.path, consumer="vllm").verdict == "unproved"
