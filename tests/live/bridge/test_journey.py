"""Qwen3.5-MoE from PEFT through training in Bridge's HybridModel to vLLM's engine, by the lines of docs/megatron.md."""

import contextlib
import json
import os
import shlex
import subprocess

import torch

from tests.judges import bridge_lora, megatron_model, ranks, tiny_models
from tests.live.bridge.test_families import IDS, adapted, build, resume
from tests.snippets import blocks
from tests.support import ROOT

# isort: split
from megatron.core.models.hybrid.hybrid_model import HybridModel

INTO_BRIDGE, OUT_TO_VLLM = blocks(ROOT / "docs" / "megatron.md", "bash")[0].splitlines()
LAYOUTS = [{"tp": 2, "ep": 2}, {"pp": 2}]


def train(folder, lines, layout):
    """The logits before and after a few steps. At these layouts no LoRA weight has a replica."""
    chunks, checkpoint = build(folder, lines, layout)
    assert isinstance(chunks[0].language_model, HybridModel)
    resume(chunks, checkpoint)
    before = megatron_model.logits(chunks, IDS).detach()
    optimizer = torch.optim.AdamW([weight for weight in chunks[0].parameters() if weight.requires_grad], lr=0.01)
    for _ in range(3):
        megatron_model.backward(chunks, IDS)
        assert all(weight.grad is not None for weight in optimizer.param_groups[0]["params"])
        optimizer.step()
        optimizer.zero_grad()
    bridge_lora.save(chunks, "run", step=4)
    return before, megatron_model.logits(chunks, IDS).detach()


def test_peft_to_training_to_vllm(cli, tmp_path):
    start = adapted("qwen3_5_moe_vl", tmp_path)

    def next_step(line):
        done = cli(*shlex.split(line)[1:], "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)["next_step"]

    serve_lines, trained = [], []
    for number, layout in enumerate(LAYOUTS):
        (here := tmp_path / str(number)).mkdir()
        (here / "adapter").symlink_to(tmp_path / "adapter")
        with contextlib.chdir(here):
            lines = next_step(INTO_BRIDGE.replace("--tp 2", f"--tp {layout.get('tp', 1)}"))
            before, after = ranks.launch(train, 2, tmp_path, lines, layout)[0]
            serve_lines.append(next_step(OUT_TO_VLLM))
        assert (before - start).abs().max() < 1e-4 < 0.5 < (after - start).abs().max()
        trained.append((after[0].log_softmax(-1), (before - start).abs().max()))

    command = [os.environ["SERVING_PYTHON"], "-m", "tests.judges.vllm_scores", *serve_lines]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    bare, *served = torch.tensor(json.loads(done.stdout.splitlines()[-1]))
    assert (bare - tiny_models.logits(tiny_models.build(tmp_path / "base"))[0].log_softmax(-1)).abs().max() < 1e-4
    for scores, (expected, at_start) in zip(served, trained, strict=True):
        print(f"Megatron is {at_start:.1e} from PEFT at the start, and {(scores - expected).abs().max():.1e} from vLLM")
        assert (scores - expected).abs().max() < 1e-4
