"""Quantised bases. compressed-tensors writes its own and decodes our merges; transformers decodes MXFP4.

ModelOpt's and Quark's checkpoints are imitations: compressed-tensors' values under those publishers' keys and configs.
"""

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.checkpoints import load_checkpoint, save_checkpoint
from tests.judges.compressed import PRESETS, Compressed
from tests.judges.peft_training import train
from tests.judges.tiny_models import CONFIGS
from tests.support import DEVICES, assert_identical, edit_json, read_json, renamed, without

SIZES = {"hidden_size": 256, "head_dim": 64, "num_experts": 2, "moe_intermediate_size": 128}
TARGETS = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.gate_up_proj"]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(CONFIGS["qwen3_moe"] | SIZES | {"num_hidden_layers": 1}, tmp_path_factory.mktemp("run"), **TARGETS)


@pytest.fixture(scope="module")
def update(run):
    before, after = (
        load_checkpoint(run.base),
        load_checkpoint(lora_bridge.merge(run.adapter, run.base.with_name("m")).path),
    )
    return {key: after[key] - before[key] for key in before}


def assert_near(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert (found[key].float() - value).norm() <= tolerance * value.norm(), key


@pytest.mark.sweep
@pytest.mark.parametrize("rounding", ["dithered", "nearest"])
@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors_decodes_the_merge(preset, rounding, run, update, tmp_path, monkeypatch):
    monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", 5000)
    owner = Compressed(preset)
    before = owner.compress(load_checkpoint(run.base))
    base = save_checkpoint(tmp_path / "base", before, run.base, quantization_config=owner.config)
    exact = {key: value + update[key] for key, value in owner.decompress(before).items()}

    plain = lora_bridge.merge(run.adapter, tmp_path / "plain", model=base, dtype="float32")
    assert_near(load_checkpoint(plain.path), exact, 2**-8)  # it decodes FP4 in bfloat16
    assert not any(run.load(plain.path)[1].values())

    done = lora_bridge.merge(run.adapter, tmp_path / "out", model=base, rounding=rounding)
    after = load_checkpoint(done.path)
    untouched = r"q_proj|o_proj|experts\.\d\.(gate|up)_proj"
    assert_identical(without(after, untouched), without(before, untouched))
    decoded = owner.decompress(after)
    assert_near(decoded, exact, owner.error * (1.6 if rounding == "dithered" else 1))
    gaps, sizes = (
        [values[key].norm() for key in exact] for values in ({k: decoded[k] - exact[k] for k in exact}, update)
    )
    assert done.lost == pytest.approx(float(torch.stack(gaps).norm() / torch.stack(sizes).norm()), rel=0.05)
    if rounding == "dithered":
        assert done.share_kept == pytest.approx(1, abs=0.02)
    else:
        assert done.lost < 0.9  # so it is nearer than the base

    edit_json(run.adapter / "adapter_config.json", lora_alpha=1e-20)
    try:
        same = load_checkpoint(
            lora_bridge.merge(run.adapter, tmp_path / "same", model=base, rounding=rounding, lossy=True).path
        )
    finally:
        edit_json(run.adapter / "adapter_config.json", lora_alpha=5)
    assert_near(owner.decompress(same), owner.decompress(before), 1e-6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", ["W4A16", "NVFP4A16", "FP8_BLOCK"])
def test_a_stream_has_the_merges_tensors(preset, device, run, tmp_path):
    owner = Compressed(preset)
    before = owner.compress(load_checkpoint(run.base))
    base = save_checkpoint(tmp_path / "base", before, run.base, quantization_config=owner.config)
    streamed = dict(
        refit.WeightStream({key: value.to(device) for key, value in before.items()}, run.adapter, model=base)
    )
    merged = load_checkpoint(lora_bridge.merge(run.adapter, tmp_path / "out", model=base).path)
    assert_near(
        owner.decompress({k: v.cpu() for k, v in streamed.items()}),
        owner.decompress(merged),
        0 if device == "cpu" else 1e-2,
    )


def as_modelopt_nvfp4(tensors):
    inverted = {key: 1 / value[0] if "global" in key else value for key, value in tensors.items()}
    activations = {key.replace("weight_packed", "input_scale"): torch.tensor(1.0) for key in tensors if "packed" in key}
    return renamed(renamed(inverted, "weight_global_scale", "weight_scale_2"), "_packed", "") | activations


def as_modelopt_blocks(tensors):
    return {key: value[:, None, :, None] if "scale" in key else value for key, value in tensors.items()}


@pytest.mark.parametrize(
    ("preset", "respell", "config"),
    [
        ("NVFP4A16", as_modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        ("NVFP4A16", as_modelopt_nvfp4, None),  # its config may be in hf_quant_config.json alone
        ("FP8_BLOCK", as_modelopt_blocks, {"quant_algo": "FP8_PB_WO"}),
        (
            "FP8_BLOCK",
            lambda t: renamed(t, "_scale", "_scale_inv"),
            {"quant_method": "fp8", "weight_block_size": [128] * 2},
        ),
        (
            "FP8_BLOCK",
            lambda t: renamed(t, "weight_scale", "scale"),
            {"quant_method": "fp8", "weight_block_size": [128] * 2},
        ),
        ("FP8_DYNAMIC", dict, {"quant_method": "fbgemm_fp8"}),
        (
            "FP8_DYNAMIC",
            lambda t: {k: v.flatten() if "scale" in k else v for k, v in t.items()},
            {"quant_method": "quark"},
        ),
    ],
)
def test_each_publishers_spelling_gives_the_same_model(preset, respell, config, run, tmp_path):
    owner = Compressed(preset)
    tensors, merged = owner.compress(load_checkpoint(run.base)), {}
    for name, (own, settings) in {"one": (tensors, owner.config), "other": (respell(tensors), config)}.items():
        base = save_checkpoint(tmp_path / name, own, run.base, quantization_config=settings)
        (base / "hf_quant_config.json").write_text("{}")
        merged[name] = lora_bridge.merge(run.adapter, tmp_path / f"{name}-plain", model=base, dtype="float32").path
        assert (
            load_checkpoint(lora_bridge.merge(run.adapter, tmp_path / f"{name}-out", model=base).path).keys()
            == own.keys()
        )
    assert_near(*map(load_checkpoint, merged.values()), 1e-6)
    assert "quantization_config" not in read_json(merged["other"] / "config.json")
    assert not (merged["other"] / "hf_quant_config.json").exists()


def test_transformers_decodes_a_merge_into_gpt_oss(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    run = train(CONFIGS["gpt_oss"] | sizes, tmp_path, lora_alpha=40, **TARGETS)
    before, generator = load_checkpoint(run.base), torch.Generator().manual_seed(0)
    for key in [key for key in before if key.endswith("_proj") and "experts" in key]:
        experts, inputs, outputs = before.pop(key).shape
        shape = (experts, outputs, inputs // 32)
        before[f"{key}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        before[f"{key}_scales"] = torch.randint(120, 123, shape, generator=generator, dtype=torch.uint8)
    base = save_checkpoint(tmp_path / "mxfp4", before, run.base, quantization_config={"quant_method": "mxfp4"})

    def decoded(folder):
        config = transformers.Mxfp4Config(dequantize=True)
        model, report = run.load(folder, quantization_config=config, dtype=torch.float32)
        assert not any(report.values())
        return {key: value.float() for key, value in model.state_dict().items()}

    plain, trained = load_checkpoint(run.base), load_checkpoint(lora_bridge.merge(run.adapter, tmp_path / "m").path)
    exact = {key: value + trained[key] - plain[key] for key, value in decoded(base).items()}
    assert_near(
        load_checkpoint(lora_bridge.merge(run.adapter, tmp_path / "plain", model=base, dtype="fp32").path), exact, 1e-6
    )
    done = lora_bridge.merge(run.adapter, tmp_path / "out", model=base)
    assert_near(decoded(done.path), exact, 0.2)
    assert 0.01 < done.lost < 0.4 and done.share_kept == pytest.approx(1, abs=0.02)
    after = load_checkpoint(done.path)
    assert_identical(
        without(after, "q_proj|o_proj|gate_up_proj_[bs][lc]"), without(before, "q_proj|o_proj|gate_up_proj_[bs][lc]")
    )
    assert_identical(dict(refit.WeightStream(base, run.adapter)), after)
    key = "model.layers.0.mlp.experts.gate_up_proj"
    assert (
        convert_moe_packed_tensors(after[f"{key}_blocks"], after[f"{key}_scales"])
        .float()
        .equal(decoded(done.path)[key])
    )


@pytest.mark.parametrize(("method", "key"), [("quanto", "weight"), ("gptq", "qweight")])
def test_an_undecoded_base_is_copied_where_it_can_be_and_else_names_the_way_out(method, key, run, tmp_path):
    tensors = load_checkpoint(run.base)
    module = "model.layers.0.self_attn.o_proj"
    tensors[f"{module}.{key}"] = torch.zeros(tensors.pop(f"{module}.weight").numel() // 2, 1, dtype=torch.uint8)
    base = save_checkpoint(tmp_path / "base", tensors, run.base, quantization_config={"quant_method": method})
    for options in ({}, {"exclude": ["o_proj"], "dtype": "bf16"}):
        with pytest.raises(LoraBridgeError, match=rf"(?s)quantised with {method}.*Pass the unquantised model"):
            lora_bridge.merge(run.adapter, tmp_path / "out", model=base, **options)
    merged = load_checkpoint(lora_bridge.merge(run.adapter, tmp_path / "out", model=base, exclude=["o_proj"]).path)
    assert merged[f"{module}.{key}"].equal(tensors[f"{module}.{key}"])


def test_integers_with_a_zero_point_are_refused(run, tmp_path):
    owner = Compressed("W4A16")
    tensors = owner.compress(load_checkpoint(run.base))
    tensors["model.layers.0.self_attn.q_proj.weight_zero_point"] = torch.zeros(16, 1, dtype=torch.int32)
    base = save_checkpoint(tmp_path / "base", tensors, run.base, quantization_config=owner.config)
    with pytest.raises(LoraBridgeError, match="weight_zero_point"):
        lora_bridge.merge(run.adapter, tmp_path / "out", model=base)
