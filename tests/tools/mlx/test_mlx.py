"""What real mlx-lm saved, and bad input. The tests in `mlx_lm/` have mlx-lm itself judge our exports."""

import shlex

import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import peft_loader, tiny_models
from tests.support import CONFIG, FIXTURES, assert_identical, case, copy_tree, edit_json, read_json, renamed, without

SAVED = FIXTURES / "mlx"
WEIGHTS = "adapters.safetensors"
Q = "model.layers.1.self_attn.q_proj"


@pytest.fixture
def saved(tmp_path):
    return copy_tree(SAVED / "qwen3_moe", tmp_path / "saved")


@pytest.mark.parametrize("name", ["qwen3_moe", "llama-tied", "llama-dora"])
def test_peft_gives_the_logits_that_mlx_lm_gave(name, tmp_path):
    done = lora_bridge.convert(SAVED / name, tmp_path, to="peft")
    found = tiny_models.logits(peft_loader.load(SAVED / name / "base", done.path))
    torch.testing.assert_close(found, load_file(SAVED / name / "logits.safetensors")["logits"], atol=2e-5, rtol=0)


def test_we_write_what_mlx_lm_wrote(saved, tmp_path):
    between = lora_bridge.convert(saved, tmp_path / "vllm", to="vllm", exclude=["gate"]).path
    for _ in range(2):
        done = lora_bridge.convert(between, tmp_path / "out", to="mlx", force=True)
    assert_identical(load_file(done.path / WEIGHTS), without(load_file(saved / WEIGHTS), r"\.gate\."))
    assert read_json(done.path / CONFIG)["lora_parameters"]["scale"] == 20


def test_a_snapshot_is_read_when_it_is_named(saved):
    snapshot = saved / f"0000001_{WEIGHTS}"
    assert_identical(lora_bridge.convert(snapshot, to="mlx").tensors, load_file(snapshot))
    assert not lora_bridge.diff(saved, snapshot).same


def test_a_file_of_that_name_with_pefts_config_is_pefts(tmp_path):
    folder = case("llama-all").copy(tmp_path)
    file = (folder / "adapter_model.safetensors").rename(folder / WEIGHTS)
    assert lora_bridge.open_adapter(file).format == "peft"


@pytest.mark.parametrize("consumer", ["peft", "vllm", "sglang"])
def test_other_tools_are_said_to_refuse_it_until_it_is_converted(consumer, saved, cli):
    report = lora_bridge.check(saved, consumer=consumer, exclude=["gate"])
    assert report.verdict == "refused"
    assert cli(*shlex.split(report.command)[1:]).status == 0
    assert lora_bridge.check(f"{saved}-{consumer}", consumer=consumer).verdict == "applied"


def test_a_missing_scale_can_be_given(saved):
    edit_json(saved / CONFIG, lora_parameters={"rank": 8, "alpha": 16})
    with pytest.raises(LoraBridgeError, match="source_alpha"):
        lora_bridge.open_adapter(saved)
    assert lora_bridge.diff(lora_bridge.open_adapter(saved, source_alpha=160), SAVED / "qwen3_moe").same


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fine_tune_type": "full", "lora_parameters": None}, "mlx_lm.fuse"),
        ({"fine_tune_type": ["lora"]}, "must have lora or dora"),
        ({"fine_tune_type": "dora"}, r"has no \S+\.m\n"),
        ({"lora_parameters": [8]}, "has no lora_parameters"),
        ({"lora_parameters": {"rank": "8", "scale": 20}}, "the rank '8'"),
        ({"lora_parameters": {"rank": 4, "scale": 20}}, "has rank 8, but the adapter's config says 4"),
        ({"lora_parameters": {"rank": 8, "scale": "20"}}, "the scale '20'"),
        ({"model": None}, "does not name its base"),
        ({"model": str(case("llama-all").base)}, "names no module of this llama model"),
    ],
)
def test_a_bad_config_is_refused(fields, message, saved):
    edit_json(saved / CONFIG, **fields)
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.open_adapter(saved)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: without(tensors, "q_proj.lora_b"), f"has no {Q}.lora_b"),
        (lambda tensors: tensors | {f"{Q}.m": torch.ones(32)}, "is no LoRA factor"),
        (lambda tensors: tensors | {f"{Q}.lora_b": torch.ones(32, 8)}, r"\[32, 8\], but this model needs \[8, 32\]"),
        (lambda tensors: tensors | {f"{Q}.lora_a": torch.ones(24, 8) * torch.nan}, "holds NaN"),
        (lambda tensors: tensors | {f"{Q}.lora_a": torch.ones(24, 8).int()}, "has dtype int32"),
        (lambda tensors: tensors | renamed(tensors, "^model", "language_model.model"), "adapt the same rows"),
    ],
)
def test_bad_tensors_are_refused(edit, message, saved):
    save_file({key: value.clone() for key, value in edit(load_file(saved / WEIGHTS)).items()}, saved / WEIGHTS)
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.convert(saved, to="peft")


def test_a_type_that_it_lacks_is_refused_with_a_way_out(tmp_path):
    text_only = case("qwen3_5-all")
    with pytest.raises(LoraBridgeError, match=r"no qwen3_5_text model.*\n.*It has qwen3_5"):
        lora_bridge.convert(text_only, to="mlx", model=text_only.base)
    done = lora_bridge.convert(text_only, to="mlx", model=case("qwen3_5_vl-all").base)
    assert all(key.startswith("language_model.model.layers.") for key in done.tensors)


def test_what_it_would_not_apply_as_peft_does_is_refused():
    with pytest.raises(LoraBridgeError, match="mlx-lm cannot apply embed_tokens"):
        lora_bridge.convert(SAVED / "llama-tied", to="mlx")
    with pytest.raises(LoraBridgeError, match=r"cannot apply layers\.0\.self_attn\.kv_b_proj"):
        lora_bridge.convert(case("deepseek_v3-all"), to="mlx", model=case("deepseek_v3-all").base)


@pytest.mark.stress
def test_an_unproved_type_gets_a_note():
    llama = case("llama-all")
    config = read_json(llama.base / "config.json")
    for model_type, notes in (("llama", 0), ("seed_oss", 1)):
        done = lora_bridge.convert(llama, to="mlx", model=config | {"model_type": model_type})
        assert sum("unproved on" in note for note in done.notes) == notes
