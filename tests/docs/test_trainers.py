"""Each command in the table of trainers runs as it stands, on that trainer's run."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.judges import tiny_models
from tests.support import CONFIG, FIXTURES, ROOT, case, copy_tree, edit_json, read_json

PAGE = (ROOT / "docs/trainers.md").read_text()
COMMANDS = dict(re.findall(r"^\| \[?([^|\]]+?)(?:\]\S+)? \| \S+ \| `lora-bridge (.*?)` \|", PAGE, re.MULTILINE))

# A trainer's fixture, and where it goes in the run if it is only a part of one.
RUNS = {
    "Megatron-Bridge": ("bridge/hybrid_tp2_ep2", ""),
    "ART": ("written/v1/art", "checkpoints/0040"),
    "verl 0.8 and 0.9, Megatron": ("runs/verl_tp2_ep2", ""),
    "verl 0.7, Megatron": ("runs/verl0.7_ep2", ""),
    "verl, FSDP": ("runs/verl_fsdp2", ""),
    "SkyRL, Megatron": ("runs/skyrl_tp2_ep2_pp2", ""),
    "SkyRL, FSDP": ("runs/skyrl_fsdp", ""),
    "miles": ("runs/miles_tp2_ep2_pp2", ""),
    "ms-swift, Megatron": ("runs/swift_qwen3_5", ""),
    "NeMo-RL": ("runs/automodel", "step_10/policy/weights"),
    "NeMo 2": ("runs/nemo_megatron_core0.15", ""),
    "NeMo Automodel": ("runs/automodel", ""),
    "transformers' Trainer, TRL, Unsloth, Axolotl": (case("qwen3_moe-all").folder, "checkpoint-5"),
    "Trainer, FSDP's sharded state dict": ("runs/trainer_fsdp2", ""),
    "torchtune": (case("qwen3_moe-all").folder, "epoch_0"),
    "mistral-finetune": (case("mixtral-all").folder, "checkpoints/checkpoint_000100/consolidated"),
}


def config_of(fixture):
    for config in filter(Path.exists, (fixture / "config.json", fixture / "base/config.json")):
        return read_json(config)
    if fixture.parent.name in ("runs", "bridge"):
        about = read_json(fixture / "about.json")
        return tiny_models.CONFIGS[about["model"]] | about["config"]
    return tiny_models.CONFIGS["qwen3_moe"]


@pytest.mark.parametrize("trainer", sorted({*COMMANDS, *RUNS}))
def test_the_command_needs_nothing_more(trainer, tmp_path, monkeypatch, cli):
    name, step = RUNS[trainer]
    fixture = FIXTURES / name
    saved = fixture / "run" if (fixture / "run").exists() else fixture
    run = copy_tree(saved / "epoch_0_step_2" if trainer == "NeMo-RL" else saved, tmp_path / "RUN" / step)
    if (run / CONFIG).exists():  # these fixtures' bases were built in memory, and so had no name
        edit_json(run / CONFIG, base_model_name_or_path="base")
    if trainer == "mistral-finetune":  # an imitation
        shutil.rmtree(run)
        run.mkdir()
        shapes = {"A": (2, config_of(fixture)["hidden_size"]), "B": (config_of(fixture)["hidden_size"], 2)}
        pair = {f"feed_forward.experts.{e}.w2.lora_{f}.weight": shape for e in range(4) for f, shape in shapes.items()}
        pair |= {key: (2, config_of(fixture)["intermediate_size"]) for key in pair if "lora_A" in key}
        save_file(
            {f"layers.{n}.{key}": torch.ones(shape) for n in (0, 1) for key, shape in pair.items()},
            run / "lora.safetensors",
        )
        (run / "params.json").write_text('{"lora": {"scaling": 2}}')
    for base in ("BASE", "base", "tiny/base"):
        (tmp_path / base).mkdir(parents=True)
        (tmp_path / base / "config.json").write_text(json.dumps(config_of(fixture)))
    monkeypatch.chdir(tmp_path)
    done = cli(*shlex.split(COMMANDS[trainer].replace("ALPHA", "12")))
    assert done.status == 0, done.err
    assert (tmp_path / "OUT/adapter_model.safetensors").exists()
