"""A multimodal Qwen3.5-MoE through Bridge's own recipe, and on to vLLM and PEFT, by docs/walk-through.md."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

import lora_bridge
from tests.judges import bridge_job, bridge_model, mtp_weights, ranks, tiny_models
from tests.snippets import blocks
from tests.support import ROOT

pytestmark = pytest.mark.suite("bridge")

PAGE = ROOT / "docs" / "walk-through.md"
(INTO_BRIDGE,), (TO_VLLM, TO_PEFT) = (block.splitlines() for block in blocks(PAGE, "bash"))
(PASTED,) = blocks(PAGE, "python")
TEXT = {"input_ids": torch.tensor(tiny_models.TOKENS)}


def load(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager")


def with_an_image(config):
    """A prompt that has an image of 4 by 4 patches."""
    vision, tokens = config.vision_config, 16 // config.vision_config.spatial_merge_size**2
    ids = [3, config.vision_start_token_id, *[config.image_token_id] * tokens, config.vision_end_token_id]
    ids = torch.tensor([(ids + [5, 9, 2, 7] * 6)[:24]])
    pixels = tiny_models.seeded("image", (16, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2))
    return {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": torch.tensor([[1, 4, 4]])}


def forward(model, inputs, **more):
    types = (inputs["input_ids"] == model.config.image_token_id).int() if "pixel_values" in inputs else None
    return model(**inputs, mm_token_type_ids=types, **more)


@torch.no_grad()
def logits_of(model, prompts):
    return [forward(model.eval(), inputs).logits for inputs in prompts]


def gap(found, expected):
    return max(float((one - other).abs().max()) for one, other in zip(found, expected, strict=True))


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    """One of text and one with an image, in a folder that has the base as it is published."""
    monkeypatch.chdir(tmp_path)
    model = tiny_models.build("qwen3_5_moe_vl")
    mtp_weights.add_to(bridge_model.save_base(model, tmp_path / "base"))
    return [TEXT, with_an_image(model.config)]


@pytest.fixture
def command(cli):
    def run(line):
        done = cli(*shlex.split(line)[1:], "--json")
        assert done.status == 0, done.out + done.err
        return json.loads(done.out[done.out.index("{") :])  # after what the test has printed

    return run


def train_in_peft(prompts):
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    lora = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", target_parameters=experts)
    torch.manual_seed(0)
    model = peft.get_peft_model(load(Path("base").absolute()), lora)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.02)
    for inputs in prompts * 2:
        forward(model, inputs, labels=inputs["input_ids"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("adapter")
    return logits_of(model, prompts)


def run_job(script, prompts):
    """Its first step, and its logits before and after it trains. Every call is a new job, from the same script."""

    def job():
        cfg = bridge_job.stock_recipe(Path("base").absolute(), Path("run").absolute())
        exec(script, {"cfg": cfg, "lora_bridge": lora_bridge})
        running = bridge_job.Job(cfg)
        assert (cfg.model.tensor_model_parallel_size, cfg.model.mtp_num_layers) == (2, 1)
        first, before = running.step, list(map(running.logits, prompts))
        for inputs in prompts:
            running.train(inputs, 1)
        running.save()
        if gathered := lora_bridge.from_megatron(running.chunks, model=cfg.checkpoint.pretrained_checkpoint):
            assert lora_bridge.diff(gathered, "run").same
        return first, before, list(map(running.logits, prompts))

    return ranks.launch(job, 2)[0]


def train_stop_and_resume(script, prompts, start):
    first, before, stopped = run_job(script, prompts)
    resumed_at, resumed, trained = run_job(script, prompts)
    print(f"Megatron starts {gap(before, start):.1e} from transformers")
    assert (first, resumed_at) == (0, 2)
    assert gap(before, start) < 1e-4 and gap(resumed, stopped) == 0
    assert gap(stopped, start) > 0.05 and gap(trained, stopped) > 0.05
    return trained


def assert_served_and_loaded(command, prompts, trained, base):
    scorer = [os.environ["SERVING_PYTHON"], "-m", "tests.judges.vllm_scores", command(TO_VLLM)["next_step"]]
    done = subprocess.run(scorer, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    bare, served = torch.tensor(json.loads(done.stdout.splitlines()[-1]))
    expected = trained[0][0].log_softmax(-1)
    assert command(TO_PEFT)["kept"] != "lossy"
    assert peft.PeftConfig.from_pretrained("trained").base_model_name_or_path == str(Path(base).absolute())
    loaded = logits_of(peft.PeftModel.from_pretrained(load(base), "trained"), prompts)
    print(f"vLLM is {gap([served], [expected]):.1e} from Megatron, and PEFT {gap(loaded, trained):.1e}")
    assert gap([served], [expected]) < 1e-4 < 0.05 < gap([bare], [expected])
    assert gap(loaded, trained) < 1e-4


def test_from_pefts_all_linear(prompts, command):
    start = train_in_peft(prompts)
    assert gap(start, logits_of(load("base"), prompts)) > 0.05
    assert command(INTO_BRIDGE)["next_step"] == Path("start/recipe_lines.py").read_text().rstrip()
    assert_served_and_loaded(command, prompts, train_stop_and_resume(PASTED, prompts, start), "new-base")


def test_from_bridges_bare_lora(prompts, command):
    trained = train_stop_and_resume("", prompts, logits_of(load("base"), prompts))
    assert_served_and_loaded(command, prompts, trained, "base")

    before, after = (
        load_file("base/model.safetensors"),
        load_file(lora_bridge.merge("run", "merged").path / "model.safetensors"),
    )
    changed = {key for key in before if not before[key].equal(after[key])}
    assert {"mtp.layers.0.self_attn.q_proj.weight", "model.visual.blocks.0.attn.qkv.weight"} <= changed


def test_one_call_sets_up_the_recipe(prompts, command):
    start = train_in_peft(prompts)
    command(INTO_BRIDGE)
    (call,) = (code for code in blocks(ROOT / "docs" / "megatron.md", "python") if "set_up_recipe" in code)
    train_stop_and_resume(call, prompts, start)
