"""FP8 bases, against a quantiser that loops over blocks. gate_up_proj is [20, 24] and down_proj [24, 10]."""

import itertools

import pytest
import torch
import transformers

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.support import assert_identical, case, without

QWEN, TURNED = case("qwen3_moe-all"), case("qwen3_vl_moe-all")
FP8 = torch.float8_e4m3fn


def cells(shape, block):
    starts = (enumerate(range(0, size, step)) for size, step in zip(shape, block, strict=True))
    for (i, top), (j, left) in itertools.product(*starts):
        yield (..., i, j), (..., slice(top, top + block[0]), slice(left, left + block[1]))


def cell_of(block, shape, turned):
    """As the weight is held. `block` is (outputs, inputs), "channel" or "tensor"."""
    if isinstance(block, tuple):
        return block[::-1] if turned else block
    return tuple(shape) if block == "tensor" else (shape[0], 1) if turned else (1, shape[1])


def quantised(found, block, stacked=True, powers_of_two=False):
    tensors = {}
    for key, weight in published_tensors(found, stacked=stacked).items():
        tensors[key] = weight
        if "_proj" not in key or "visual" in key:
            continue
        cell = cell_of(block, weight.shape[-2:], found is TURNED and weight.ndim == 3)
        grid = torch.empty(
            *weight.shape[:-2], *(-(-n // size) for n, size in zip(weight.shape[-2:], cell, strict=True))
        )
        for index, area in cells(weight.shape[-2:], cell):
            scale = weight[area].abs().amax((-2, -1)) / 448
            grid[index] = 2 ** scale.log2().ceil() if powers_of_two else scale
            weight[area] /= grid[index][..., None, None]
        tensors[key] = weight.to(FP8)
        if isinstance(block, tuple):
            tensors[f"{key}_scale_inv"] = grid
        else:  # [outputs, 1], whichever way the weight is held
            tensors[f"{key}_scale"] = grid.reshape(weight.shape[:-2] + ((-1, 1) if block == "channel" else ()))
    return tensors


def dequantised(tensors, key, block, turned=False):
    weight = tensors[key].float()
    cell = cell_of(block, weight.shape[-2:], turned)
    grid = tensors.get(f"{key}_scale_inv", tensors.get(f"{key}_scale"))
    grid = grid.reshape(*weight.shape[:-2], -(-weight.shape[-2] // cell[0]), -1)
    for index, area in cells(weight.shape[-2:], cell):
        weight[area] *= grid[index][..., None, None]
    return weight


def settings(block, **more):
    blocks = {"weight_block_size": list(block)} if isinstance(block, tuple) else {}
    return {"quantization_config": {"quant_method": "fp8", **blocks, **more}}


# (5, 6) gives gate_up_proj a square grid; (8, 8) and (16, 7) leave edges that do not fill a block.
@pytest.mark.sweep
@pytest.mark.parametrize("block", [(5, 6), (2, 8), (8, 8), (16, 7), (128, 128), "channel", "tensor"], ids=str)
@pytest.mark.parametrize("found", [QWEN, TURNED], ids=str)
def test_dequantise_add_requantise(found, block, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", 100)  # several bands
    before = quantised(found, block)
    base = save_checkpoint(tmp_path / "base", before, found.base, **settings(block))
    done = lora_bridge.merge(found, tmp_path / "out", model=base)
    after = load_checkpoint(tmp_path / "out")
    for key, delta in found.update.items():
        turned = found is TURNED and delta.ndim == 3
        exact = dequantised(before, key, block, turned) + (delta.mT if turned else delta)
        assert after[key].dtype == FP8
        torch.testing.assert_close(dequantised(after, key, block, turned), exact, rtol=1 / 8, atol=1e-4)
    assert 0.001 < done.lost < 0.3


def test_transformers_dequantises_the_result_to_the_same_values(tmp_path):
    block, found = (8, 8), case("llama-all")
    base = save_checkpoint(tmp_path / "base", quantised(found, block), found.base, **settings(block))
    after = load_checkpoint(lora_bridge.merge(found, tmp_path / "out", model=base).path)
    config = transformers.FineGrainedFP8Config(weight_block_size=block, dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=config, dtype=torch.float32
    )
    for key in found.update:
        torch.testing.assert_close(model.get_parameter(key), dequantised(after, key, block))


@pytest.mark.parametrize("stated", [{"scale_fmt": "ue8m0"}, {}], ids=["stated", "unstated"])
def test_power_of_two_scales_stay_so_and_a_zero_update_changes_nothing(stated, tmp_path):
    before = quantised(QWEN, (8, 8), stacked=False, powers_of_two=True)
    base = save_checkpoint(tmp_path / "base", before, QWEN.base, **settings((8, 8), **stated))
    after = load_checkpoint(lora_bridge.merge(QWEN, tmp_path / "out", model=base).path)
    scales = [key for key in after if key.endswith("scale_inv")]
    assert all((torch.frexp(after[key]).mantissa == 0.5).all() for key in scales)
    assert any((after[key] > before[key]).any() for key in scales)
    untrained = QWEN.copy(tmp_path / "zero", {key: value * ("lora_A" in key) for key, value in QWEN.tensors.items()})
    assert_identical(load_checkpoint(lora_bridge.merge(untrained, tmp_path / "same", model=base).path), before)


def test_block_scales_held_the_other_way_round_are_refused(tmp_path):
    tensors = {
        k: v.mT.contiguous() if "experts" in k and "scale" in k else v for k, v in quantised(TURNED, (8, 8)).items()
    }
    base = save_checkpoint(tmp_path / "base", tensors, TURNED.base, **settings((8, 8)))
    with pytest.raises(LoraBridgeError, match=r"down_proj_scale_inv has shape \[4, 3, 2\]"):
        lora_bridge.merge(TURNED, tmp_path / "out", model=base)


@pytest.mark.sweep
@pytest.mark.parametrize("block", [(5, 6), (2, 8), "channel", "tensor"], ids=str)
@pytest.mark.parametrize("found", [QWEN, TURNED], ids=str)
def test_scales_follow_their_experts_into_a_stream(found, block, tmp_path):
    base = save_checkpoint(tmp_path / "base", quantised(found, block), found.base, **settings(block))
    merged = load_checkpoint(lora_bridge.merge(found, tmp_path / "out", model=base).path)
    streamed = dict(refit.WeightStream(base, found))
    for key in (key for key in found.update if key.endswith("gate_up_proj")):
        whole = dequantised(merged, key, block, found is TURNED)
        gate, up = (
            dequantised(streamed, key.replace("gate_up_proj", f"2.{n}_proj.weight"), block) for n in ("gate", "up")
        )
        assert torch.equal(torch.cat([gate, up]), whole[2].T if found is TURNED else whole[2])
    assert_identical(dict(refit.WeightStream(base, found, keep_stacked=True)), merged)


@pytest.mark.parametrize("block", [(5, 6), "channel"], ids=str)
def test_turning_a_stacked_weight_turns_block_scales_but_not_channel_scales(block, tmp_path):
    hub = quantised(TURNED, block)
    memory = {k: v.mT.contiguous() if ".experts." in k and not k.endswith("_scale") else v for k, v in hub.items()}
    base = save_checkpoint(tmp_path / "base", memory, TURNED.base, **settings(block))
    assert_identical(dict(refit.WeightStream(base, keep_stacked=True)), hub)


def test_a_block_that_spans_gate_and_up_cannot_be_split(tmp_path):
    base = save_checkpoint(tmp_path / "base", without(quantised(QWEN, (8, 8)), "norm"), QWEN.base, **settings((8, 8)))
    with pytest.raises(LoraBridgeError, match="keep_stacked"):
        refit.WeightStream(base)


@pytest.mark.sweep
@pytest.mark.parametrize("keep_stacked", [False, True])
@pytest.mark.parametrize("block", [(5, 6), (2, 8), "channel"], ids=str)
@pytest.mark.parametrize("found", [QWEN, TURNED], ids=str)
def test_scales_find_their_place_in_stacked_parameters(found, block, keep_stacked, tmp_path):
    def as_in_memory(tensors):
        turns = lambda key: found is TURNED and ".experts." in key and not key.endswith("_scale")  # noqa: E731
        return {key: value.mT.contiguous() if turns(key) else value.clone() for key, value in tensors.items()}

    before = quantised(found, block)
    base = save_checkpoint(tmp_path / "base", before, found.base, **settings(block))
    parameters = as_in_memory(before)
    refit.LiveWeights(parameters, model=base).load(refit.WeightStream(base, found, keep_stacked=keep_stacked))
    merged = load_checkpoint(lora_bridge.merge(found, tmp_path / "out", model=base).path)
    assert_identical(parameters, as_in_memory(merged))


def test_gate_and_up_with_a_scale_each_do_not_fit_one(tmp_path):
    base = save_checkpoint(tmp_path / "base", quantised(QWEN, "tensor", stacked=False), QWEN.base, **settings("tensor"))
    with pytest.raises(LoraBridgeError, match="share a scale"):
        refit.LiveWeights(quantised(QWEN, "tensor"), model=base).check(refit.WeightStream(base).metadata)
