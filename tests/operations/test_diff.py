"""`diff` allows for rounding only where a cast or a rescaling explains it."""

import pytest
import torch

import lora_bridge
from tests.judges.tiny_models import seeded
from tests.support import case, release_for

QWEN = case("qwen3_moe-all")
HEAD = "base_model.model.lm_head.weight"


def saved(folder, dtype, nudged="nothing"):
    """With a trained head. What has `nudged` in its key is moved by less than one rounding of bfloat16."""
    tensors = QWEN.tensors | {HEAD: seeded("head", (64, 24))}
    moved = {key: value * (1 + 2e-3 * seeded(key, value.shape) * (nudged in key)) for key, value in tensors.items()}
    return QWEN.copy(folder, {key: value.to(dtype) for key, value in moved.items()}, modules_to_save=["lm_head"])


@pytest.mark.parametrize("nudged", ["lora_", "lora_B", "lm_head"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_later_step_differs_however_close_it_is(dtype, nudged, tmp_path):
    steps = saved(tmp_path / "early", dtype), saved(tmp_path / "late", torch.bfloat16, nudged)
    found = lora_bridge.diff(*steps)
    assert not found.same and found.error < 2**-7
    assert lora_bridge.diff(*steps, tolerance=2**-7).same


def test_a_cast_is_the_same_even_once_it_is_widened_again(tmp_path):
    wide, narrow = saved(tmp_path / "wide", torch.float32), saved(tmp_path / "narrow", torch.bfloat16)
    widened = lora_bridge.convert(narrow, tmp_path / "widened", to="peft", dtype="float32").path
    for other in (narrow, widened):
        found = lora_bridge.diff(wide, other)
        assert found.same and 1e-4 < found.error < found.tolerance == 2**-7


@pytest.mark.parametrize("to", ["peft", "vllm", "megatron-bridge"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_rescaling_is_the_same(dtype, to, tmp_path):
    source = QWEN.copy(tmp_path / "source", {key: value.to(dtype) for key, value in QWEN.tensors.items()})
    done = lora_bridge.convert(source, tmp_path / "out", to=to, alpha=7, rank=16, **release_for(to))
    found = lora_bridge.diff(source, done.path)
    assert found.same and found.error > 0 and done.kept == "same update"
