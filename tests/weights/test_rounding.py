"""Rounding keeps an update on average, in every number format, and its bytes depend only on what an element is."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from lora_bridge.weights import kernel
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import ranks, tiny_models
from tests.judges.compressed import PRESETS, Compressed
from tests.support import DEVICES, assert_identical, case, files, save_adapter

SIZE, MODULE = 512, "model.layers.0.self_attn.o_proj"
KEY = f"{MODULE}.weight"
MODEL = tiny_models.CONFIGS["llama"] | {"hidden_size": SIZE, "head_dim": SIZE // 4, "num_attention_heads": 4}
FORMATS = ["bfloat16", "float16", *PRESETS]
QWEN = case("qwen3_moe-all")


class Base:
    """One matrix in a number format. compressed-tensors encodes it, and decodes the merge."""

    def __init__(self, format, folder, seed=0, spread=0.02):
        weight = {KEY: spread * torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(seed))}
        self.folder, self.codec = folder, Compressed(format) if format in PRESETS else None
        save_adapter(folder / "config", {}, MODEL).joinpath("adapter_config.json").rename(folder / "config.json")
        tensors = self.codec.compress(weight) if self.codec else {KEY: weight[KEY].to(getattr(torch, format))}
        quantised = {"quantization_config": self.codec.config} if self.codec else {}
        self.path = save_checkpoint(folder / "base", tensors, folder, **quantised)
        self.values = self.decoded(self.path)
        # The mean gap between neighbouring values, as far as the weights show it.
        self.step = (
            float(self.values[0].unique().diff().max()) / 4
            if self.codec
            else spread * torch.finfo(tensors[KEY].dtype).eps
        )

    def decoded(self, folder):
        tensors = load_checkpoint(folder)
        return (self.codec.decompress(tensors) if self.codec else tensors)[KEY].double()

    def merge(self, a, b, **options):
        pair = {f"base_model.model.{MODULE}.lora_A.weight": a, f"base_model.model.{MODULE}.lora_B.weight": b}
        adapter = save_adapter(self.folder / "adapter", pair, {"r": len(a), "lora_alpha": len(a)})
        return lora_bridge.merge(adapter, self.folder / "merged", model=self.path, force=True, **options)


def factors(size, seed=0):
    """Of rank 4, whose product has elements of about this size."""
    generator = torch.Generator().manual_seed(seed + 1)
    return torch.randn(4, SIZE, generator=generator), size / 2 * torch.randn(SIZE, 4, generator=generator)


@pytest.mark.sweep
@pytest.mark.parametrize("format", FORMATS)
@settings(derandomize=True, deadline=None, max_examples=4, database=None)
@given(seed=st.integers(0, 1000), steps=st.sampled_from([0.02, 0.1, 0.5, 3]), spread=st.sampled_from([0.02, 1e-4]))
def test_rounding_is_unbiased(format, tmp_path_factory, seed, steps, spread):
    base = Base(format, tmp_path_factory.mktemp("case"), seed, spread)
    a, b = factors(steps * base.step, seed)
    done = base.merge(a, b, lossy=True)
    update = (b @ a).double()
    error = base.decoded(done.path) - base.values - update
    is_largest = base.values.abs() == base.values.abs().unflatten(1, (-1, 16)).amax(2).repeat_interleave(16, 1)
    # A bias would show along the update, towards zero, upwards, or on the weights at the end of their group's range.
    for direction in (update, base.values.sign(), torch.ones_like(error), base.values.sign() * is_largest):
        terms = error * direction
        assert terms.sum().abs() <= 5 * terms.norm()
    assert done.share_kept == pytest.approx(1 + float((error * update).sum() / update.square().sum()), abs=0.02)


@pytest.mark.parametrize("format", FORMATS)
def test_a_small_update_is_kept_where_the_nearest_values_lose_it(format, tmp_path):
    base = Base(format, tmp_path)
    a, b = factors(0.02 * base.step)

    def kept(rounding):
        done = base.merge(a, b, rounding=rounding)
        return float(((base.decoded(done.path) - base.values) * (b @ a)).sum() / (b @ a).square().sum())

    assert kept("dithered") == pytest.approx(1, abs=0.08)
    assert kept("nearest") < 0.5


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_with_no_update_does_not_change(format, dtype, tmp_path):
    base = Base(format, tmp_path)
    a, b = factors(0.5 * base.step)
    b[128:] = 0
    merged = base.merge(a, b, dtype=dtype, lossy=True).path
    after = load_checkpoint(merged)[KEY].double() if dtype else base.decoded(merged)
    before = load_checkpoint(base.merge(a, 0 * b, dtype=dtype, rounding="nearest").path)[KEY] if dtype else base.values
    assert after[128:].equal(before[128:].double())
    assert not after[:128].equal(before[:128].double())


def test_the_noise_has_no_more_structure_than_independent_noise(tmp_path):
    base = Base("W4A16", tmp_path)
    done = base.merge(torch.ones(1, SIZE), torch.full((SIZE, 1), 0.1 * base.step))
    error = base.decoded(done.path) - base.values - 0.1 * base.step
    shuffled = error.flatten()[torch.randperm(SIZE**2, generator=torch.Generator().manual_seed(0))].view_as(error)
    assert torch.linalg.matrix_norm(error, 2) < 1.3 * torch.linalg.matrix_norm(shuffled, 2)


def test_noise_that_drowns_the_update_is_refused_with_two_ways_out(tmp_path, cli):
    base = Base("MXFP4A16", tmp_path)
    a, b = factors(2e-4 * base.step)
    with pytest.raises(LoraBridgeError, match=r'(?s)dtype="bfloat16".*lossy=True'):
        base.merge(a, b)
    assert not (tmp_path / "merged").exists()
    command = "merge", tmp_path / "adapter", tmp_path / "out", "--model", base.path, "--force"
    noisy, wide = cli(*command, "--lossy"), cli(*command, "--dtype", "bfloat16")
    assert (noisy.status, wide.status) == (0, 0)
    assert "drowns the update" in noisy.err and "drowns" not in wide.err
    assert "at worst" in wide.out and "self_attn.o_proj" in wide.out


def test_the_worst_kind_of_module_comes_first(tmp_path):
    faint = {key: value * (0.003 if "o_proj.lora_B" in key else 1) for key, value in QWEN.tensors.items()}
    base = save_checkpoint(tmp_path / "base", published_tensors(QWEN, torch.bfloat16), QWEN.base)
    done = lora_bridge.merge(QWEN.copy(tmp_path / "faint", faint), tmp_path / "out", model=base, rounding="nearest")
    (worst, share), *_ = done.shares_kept.items()
    assert worst == "self_attn.o_proj" and share < 0.9 < done.share_kept


@pytest.mark.stress
def test_bytes_depend_on_no_thread_tile_bucket_rank_source_or_layout(tmp_path, monkeypatch):
    faint = QWEN.copy(tmp_path / "faint", lora_alpha=0.05)
    stacked, apart = (
        save_checkpoint(tmp_path / str(stacks), published_tensors(QWEN, torch.bfloat16, stacks), QWEN.base)
        for stacks in (True, False)
    )
    expected = lora_bridge.merge(faint, tmp_path / "expected", model=apart, jobs=1).path

    @settings(derandomize=True, deadline=None, max_examples=8, database=None)
    @given(
        jobs=st.integers(1, 5),
        tile=st.integers(1, 700),
        bucket=st.integers(1, 20_000),
        layout=st.sampled_from([{"to": "vllm"}, {"to": "megatron", "tp": 2, "ep": 2}, {"to": "verl"}]),
    )
    def holds(jobs, tile, bucket, layout):
        monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", tile)
        source = lora_bridge.convert(faint, tmp_path / "source", force=True, **layout).path
        assert files(lora_bridge.merge(source, tmp_path / "out", model=apart, jobs=jobs, force=True).path) == files(
            expected
        )
        buckets = refit.WeightStream(stacked, source, bucket_bytes=bucket).buckets()
        assert_identical(dict(pair for pairs in buckets for pair in pairs), load_checkpoint(expected))

    holds()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ranks.LOOPBACK)
    command = [*ranks.torchrun(2), "-m", "lora_bridge", "merge", faint, tmp_path / "ranks", "--model", apart]
    subprocess.run([sys.executable, *command], check=True, capture_output=True, timeout=120)
    assert files(tmp_path / "ranks") == files(expected)


@pytest.mark.stress
@pytest.mark.parametrize("rounding", ["dithered", "nearest"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_compiled_kernel_gives_torchs_bytes(family, rounding, tmp_path, monkeypatch):
    found = case(f"{family}-all")
    tensors, adapters = published_tensors(found, torch.bfloat16), [found.copy(tmp_path / "faint", lora_alpha=0.05)]
    base = save_checkpoint(tmp_path / "base", tensors, found.base)
    monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", 100)

    def merge(compiled_from, model=base):
        monkeypatch.setattr("lora_bridge.weights.plan.COMPILED_FROM", compiled_from)
        done = lora_bridge.merge(adapters, tmp_path / "out", model=model, rounding=rounding, force=True)
        return files(done.path), pytest.approx((done.share_kept, done.lost), rel=1e-4)

    for _ in range(2):  # one term, and then a sum
        by_torch, by_kernel = merge(2**60), merge(0)
        assert by_kernel[0] == by_torch[0] and by_kernel[1].expected == by_torch[1]
        adapters.append(found.copy(tmp_path / "second", lora_alpha=-3))
    assert kernel._merge.signatures
    tensors["model.layers.1.self_attn.o_proj.weight"][3, 3] = torch.nan
    with pytest.raises(LoraBridgeError, match="not finite"):
        merge(0, save_checkpoint(tmp_path / "damaged", tensors, found.base))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["bfloat16", "FP8_BLOCK", "NVFP4A16", "W4A16"])
def test_every_device_gives_the_cpus_bytes(form, device, tmp_path):
    base = Base(form, tmp_path)
    expected = base.merge(*factors(0.1 * base.step), lossy=True).path
    found = lora_bridge.merge(tmp_path / "adapter", tmp_path / "there", model=base.path, device=device, lossy=True)
    assert files(found.path) == files(expected)
    stream = refit.WeightStream(base.path, tmp_path / "adapter", device=device)
    assert_identical({name: tensor.cpu() for name, tensor in stream}, load_checkpoint(expected))
