"""Adapters on a vision tower, in vLLM's engine with an image: its log-probabilities must be PEFT's."""

import os
import shlex

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import lora_bridge
from lora_bridge.tools.vllm.model_types import PROVED
from tests.judges import tiny_models
from tests.judges.peft_training import train
from tests.judges.vllm_engine import Refused
from tests.judges.vllm_images import PATCHES, add_processor, engine_of, without_torchvision

pytestmark = pytest.mark.suite("vllm")

TYPES = [name for name in PROVED if PROVED[name].sees_images] if os.environ.get("ALL_MODEL_TYPES") else ["qwen3_vl"]
TOLERANCE = 1e-4
LINEARS = ["attn.qkv", "attn.proj", "linear_fc1", "linear_fc2"]
PROMPT = [3, 62, 60, 63, 5, 7]
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8))


@pytest.fixture(autouse=True)
def a_video_processor_without_torchvision(monkeypatch):
    without_torchvision(monkeypatch)


def config_of(model_type):
    configs = {config["model_type"]: config for config in tiny_models.CONFIGS.values()}
    if not model_type.startswith("qwen3_vl"):
        return configs[model_type]
    config = configs["qwen3_vl_moe"]
    config = config | {"vision_config": config["vision_config"] | {"deepstack_visual_indexes": [0]}}
    if model_type == "qwen3_vl":
        text = config["text_config"] | {"model_type": "qwen3_vl_text"}
        config |= {"model_type": model_type, "architectures": ["Qwen3VLForConditionalGeneration"], "text_config": text}
    return config


def trained(model_type, folder, modules):
    """On a base with a tokenizer and a processor."""
    run = train(config_of(model_type), folder, target_modules=["o_proj", *modules])
    if model_type == "qwen3_vl_moe":  # vLLM goes by the published orientation of its experts
        tensors = run.load(run.base)[0].state_dict()
        published = {key: (value.mT if ".experts." in key else value).contiguous() for key, value in tensors.items()}
        (folder / "published").mkdir()
        save_file(published, folder / "published" / "model.safetensors", {"format": "pt"})
        (folder / "published" / "config.json").write_bytes((run.base / "config.json").read_bytes())
    base = folder / "published" if model_type == "qwen3_vl_moe" else run.base
    add_processor(base)
    return run, base


def distance(scores, run, without="no such module"):
    """From PEFT's model, or from what that gives without the adapters that have this in their name."""
    model = peft.PeftModel.from_pretrained(run.base_as_trained(), run.adapter).eval()
    ids, pixels = (
        torch.tensor([scores.tokens]),
        transformers.Qwen2VLImageProcessorPil(**PATCHES)(IMAGE, return_tensors="pt"),
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= not ("_B.default" in name and without in name)
        logits = model(input_ids=ids, mm_token_type_ids=(ids == 60).int(), use_cache=False, **pixels).logits
    return float((logits[0, -1].log_softmax(-1) - scores.logprobs[0]).abs().max())


@pytest.mark.parametrize("model_type", TYPES)
def test_each_linear_module_of_the_tower_is_applied(model_type, tmp_path):
    run, base = trained(model_type, tmp_path, LINEARS[1:] if model_type == "qwen3_vl_moe" else LINEARS)
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to="vllm", model=base)
    with engine_of(done.next_step) as engine:
        for folder in (run.adapter, done.path):
            report = lora_bridge.check(folder, consumer="vllm")
            assert report.verdict == "applied" and "--enable-tower-connector-lora" in str(report.notes)
            scores = engine.see(PROMPT, IMAGE, engine.load(folder))
            assert distance(scores, run) < TOLERANCE
    keys = lora_bridge.convert(run.adapter, to="vllm").tensors
    modules = {key.partition(".lora_B")[0] for key in keys if ".visual." in key and ".lora_B" in key}
    assert len(modules) >= 6
    for module in modules:
        assert distance(scores, run, without=module) > 10 * TOLERANCE, module


@pytest.mark.parametrize("module", ["patch_embed.proj", "pos_embed"])
def test_what_is_not_linear_is_refused_and_the_rest_is_mended(module, cli, tmp_path):
    run, _ = trained("qwen3_vl", tmp_path, ["attn.qkv", module])
    with pytest.raises(lora_bridge.LoraBridgeError, match=f"vLLM cannot apply model.visual.{module}"):
        lora_bridge.convert(run.adapter, to="vllm")
    report = lora_bridge.check(run.adapter, consumer="vllm")
    assert report.verdict == "refused"
    printed = cli(*shlex.split(report.command)[1:]).out
    with engine_of(printed[printed.index("vllm serve") :]) as engine:
        with pytest.raises(Refused, match=module):
            engine.load(run.adapter)
        scores = engine.see(PROMPT, IMAGE, engine.load(tmp_path / "adapter-vllm"))
    assert distance(scores, run, without=module) < TOLERANCE < distance(scores, run, without="visual")


def test_the_moe_of_qwen3_vl_drops_the_towers_qkv(tmp_path):
    run, base = trained("qwen3_vl_moe", tmp_path, LINEARS)
    assert lora_bridge.check(run.adapter, consumer="vllm").verdict == "dropped"
    with pytest.raises(lora_bridge.LoraBridgeError, match=r"vLLM cannot apply \S+attn.qkv"):
        lora_bridge.convert(run.adapter, to="vllm")
    done = lora_bridge.convert(run.adapter, tmp_path / "out", to="vllm", model=base, merge_rest=tmp_path / "new")
    with engine_of(done.next_step) as engine:
        assert distance(engine.see(PROMPT, IMAGE, engine.load(done.path)), run) < TOLERANCE
        # The new base has qkv's update already, so this would count it twice if vLLM applied it.
        assert distance(engine.see(PROMPT, IMAGE, engine.load(run.adapter)), run) < TOLERANCE


def test_without_the_flag_the_tower_is_dropped(tmp_path):
    run, base = trained("qwen3_vl", tmp_path, LINEARS)
    with engine_of(f"vllm serve {shlex.quote(str(base))} --enable-lora") as engine:
        scores = engine.see(PROMPT, IMAGE, engine.load(run.adapter))
    assert distance(scores, run, without="visual") < TOLERANCE < distance(scores, run)


def test_a_tower_that_was_not_run_is_refused(tmp_path):
    run = train(tiny_models.CONFIGS["llama4_vl"], tmp_path, target_modules=["o_proj"])
    assert lora_bridge.check(run.adapter, consumer="vllm").verdict == "dropped"
    with pytest.raises(lora_bridge.LoraBridgeError, match="vLLM cannot apply vision_model"):
        lora_bridge.convert(run.adapter, to="vllm")
