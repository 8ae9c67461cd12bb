"""Each gets exit status 1, a message that names the tensor and the cause, and no output."""

import json
import re

import pytest
import torch

from tests.support import CONFIG, WEIGHTS, case, cases, files, read_json, renamed, without

QWEN, SEPARATE = case("qwen3_moe-all"), case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6")
TRANSPOSED = case("qwen3_moe-experts-peft0.18.1-tf5.6.2")
LAYER = "base_model.model.model.layers.1"


def poisoned(found, key, value):
    tensors = found.tensors
    tensors[key].view(-1)[-1] = value
    return tensors


# name: (case, its tensors, its config's fields, the message)
BAD = {
    "no B": (
        QWEN,
        without(QWEN.tensors, r"1\.self_attn.k_proj.lora_B"),
        {},
        r"1\.self_attn\.k_proj.lora_A.* no lora_B",
    ),
    "no A": (QWEN, without(QWEN.tensors, r"1\.mlp.experts.lora_A"), {}, r"1\.mlp\.experts\.lora_B.* no lora_A"),
    "no outer wrapper": (QWEN, without(QWEN.tensors, r"experts\.lora_"), {}, r"base_layer.lora_A.weight is there, but"),
    "NaN": (QWEN, poisoned(QWEN, f"{LAYER}.mlp.experts.lora_B.weight", torch.nan), {}, r"1.mlp.experts.lora_B.* NaN"),
    "infinity": (
        SEPARATE,
        poisoned(SEPARATE, f"{LAYER}.mlp.experts.3.up_proj.lora_A.weight", -torch.inf),
        {},
        r"1\.mlp\.experts\.3\.up_proj\.lora_A.* infinity",
    ),
    "layer": (QWEN, renamed(QWEN.tensors, r"layers\.1", "layers.2"), {}, r"layers\.2.* the model has 2 layers"),
    "expert": (SEPARATE, renamed(SEPARATE.tensors, r"experts\.3", "experts.4"), {}, r"experts\.4.* has 4 experts"),
    "lost expert": (
        SEPARATE,
        without(SEPARATE.tensors, r"experts\.[23]"),
        {},
        r"experts\.2\.\w+ is missing: experts 2, 3",
    ),
    "MTP": (
        QWEN,
        renamed(QWEN.tensors, r"model\.layers\.0", "mtp.layers.0"),
        {},
        r"(?s)mtp\.layers\.0.* --exclude mtp",
    ),
    "stray": (QWEN, QWEN.tensors | {"score.weight": torch.ones(2)}, {}, r"score\.weight is no LoRA factor"),
    "mixed": (QWEN, QWEN.tensors | without(TRANSPOSED.tensors, r"layers\.0"), {}, r"mixes .*layers\.0.*layers\.1"),
    "rank": (SEPARATE, None, {"r": 8}, r"lora_A.weight has rank \d, but the adapter's config says 8"),
    "fused rank": (TRANSPOSED, None, {"r": 8}, r"experts.*lora_A.* the config's rank 8"),
    "no alpha": (QWEN, None, {"lora_alpha": None}, r"lora_alpha .* is missing"),
    "zero alpha": (QWEN, None, {"lora_alpha": 0}, r"lora_alpha .* is 0"),
    "zero alpha pattern": (QWEN, None, {"alpha_pattern": {"q_proj": 0}}, r"alpha_pattern"),
    "text for a flag": (QWEN, None, {"use_rslora": "false"}, r"use_rslora .* is 'false'"),
    "pattern": (QWEN, None, {"rank_pattern": {"(": 3}}, r"rank_pattern has '\('"),
    "square": (case("gpt_oss-down-peft0.17.1-tf4.57.6"), None, {}, r"(?s)nothing settles .*lora_A.*--orientation"),
    "integers": (QWEN, {key: value.char() for key, value in QWEN.tensors.items()}, {}, r"lora_A.weight has dtype int8"),
    "two adapters": (QWEN, QWEN.tensors | renamed(QWEN.tensors, r"\.weight", ".ref.weight"), {}, r"several adapters"),
    "two prefixes": (QWEN, QWEN.tensors | renamed(QWEN.tensors, "^base_model.", ""), {}, r"adapt the same rows"),
    "ZeRO-3": (QWEN, {key: torch.empty(0) for key in QWEN.tensors}, {}, r"(?s)lora_A.weight is empty.*ZeRO-3"),
    "ZeRO-3, per expert": (SEPARATE, {key: torch.empty(0) for key in SEPARATE.tensors}, {}, r"(?s)is empty.*ZeRO-3"),
    "empty": (QWEN, {}, {}, r"no LoRA pair"),
    "other method": (QWEN, None, {"peft_type": "IA3"}, r"peft_type is 'IA3'"),
    "variant": (QWEN, None, {"alora_invocation_tokens": [1]}, r"activated LoRA"),
}


def assert_refused(cli, tmp_path, source, message, *flags):
    before = files(tmp_path)
    done = cli("convert", source, tmp_path / "out", "--to", "megatron", *flags)
    assert (done.status, done.out) == (1, "")
    assert re.search(message, done.err), done.err
    assert files(tmp_path) == before
    assert not (tmp_path / "out").exists()
    checked = cli("check", source, *flags)
    assert checked.status == 1
    assert re.search(message, checked.out), checked.out


@pytest.mark.parametrize("name", BAD)
def test_bad_adapters(name, cli, tmp_path):
    found, tensors, fields, message = BAD[name]
    assert_refused(cli, tmp_path, found.copy(tmp_path / "source", tensors, **fields), message)


@pytest.mark.parametrize("field", ["hidden_size", "moe_intermediate_size", "num_local_experts", "head_dim"])
def test_the_wrong_models_config(field, cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(read_json(QWEN.base / "config.json") | {field: 6}))
    assert_refused(
        cli, tmp_path, QWEN, r"(?s)lora_[AB].weight has shape .*--model", "--model", tmp_path / "config.json"
    )


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file(kept, cli, tmp_path):
    weights = QWEN.copy(tmp_path / "source") / WEIGHTS
    weights.write_bytes(weights.read_bytes()[:kept])
    assert_refused(cli, tmp_path, weights.parent, r"adapter_model.safetensors .*truncated")


def test_a_field_that_safetensors_does_not_define(cli, tmp_path):
    weights = QWEN.copy(tmp_path / "source") / WEIGHTS
    data, field = weights.read_bytes(), b'"byte_order":"big",'
    length = int.from_bytes(data[:8], "little") + len(field)
    weights.write_bytes(length.to_bytes(8, "little") + data[8:].replace(b'"dtype"', field + b'"dtype"', 1))
    assert_refused(cli, tmp_path, weights.parent, r"entry for \S+ is malformed")


def test_a_flag_that_the_shapes_contradict(cli, tmp_path):
    assert_refused(cli, tmp_path, QWEN.copy(tmp_path / "source"), "proves standard", "--orientation", "transposed")


def test_a_field_given_twice(cli, tmp_path):
    config = QWEN.copy(tmp_path / "source") / CONFIG
    config.write_text('{"lora_alpha": 99, ' + config.read_text()[1:])
    assert_refused(cli, tmp_path, config.parent, "gives lora_alpha twice")


def test_no_model_and_no_adapter(cli, tmp_path):
    assert_refused(cli, tmp_path, QWEN, "--model")
    assert_refused(cli, tmp_path, tmp_path / "absent", "does not exist")
    assert_refused(cli, tmp_path, QWEN.base, "holds no adapter")


NAMES = {
    "dora": "DoRA",
    "lora_bias": "LoRA bias",
    "modules_to_save": "modules_to_save",
    "pissa": "PiSSA",
    "embeddings_with_base": "copy of a base weight",
}


@pytest.mark.parametrize("found", [*cases("refused/llama-*"), case("qwen3_moe-embeddings_with_base")], ids=str)
def test_what_the_target_cannot_hold_is_named_and_the_way_out_works(found, cli, tmp_path):
    variant = str(found).split("-")[1]
    command = ("convert", found, tmp_path / "out", "--to", "megatron", "--model", found.base)
    done, checked = cli(*command), cli("check", found, "--model", found.base)
    assert (done.status, checked.status, list(tmp_path.iterdir())) == (1, 0, [])
    assert NAMES[variant] in done.err and NAMES[variant] in checked.err
    excludes = [
        word for pattern in re.findall(r"--exclude (\S+)\.\n", cli(*command).err) for word in ("--exclude", pattern)
    ]
    assert bool(excludes) == (variant not in ("dora", "pissa"))
    if excludes:
        done = cli(*command, *excludes)
        assert done.status == 0, done.err
        assert "left out" in done.err


def test_check_reports_every_kind_of_finding_at_once_and_grouped(cli, tmp_path):
    tensors = without(renamed(SEPARATE.tensors, r"layers\.1", "layers.9"), r"0\.mlp.experts.1.up_proj.lora_B")
    source = SEPARATE.copy(tmp_path, tensors | {"stray": torch.ones(1)}, r=8)
    findings = json.loads(cli("check", source, "--json").out)["findings"]
    assert sorted(finding["kind"] for finding in findings) == ["layer", "rank", "unknown key", "unpaired"]
    assert max(finding["count"] for finding in findings) > 2


def test_overflow_is_refused(cli, tmp_path):
    source = QWEN.copy(tmp_path / "source", poisoned(QWEN, f"{LAYER}.self_attn.o_proj.lora_B.weight", 1e6))
    done = cli("convert", source, tmp_path / "out", "--to", "vllm", "--dtype", "fp16")
    assert (done.status, "o_proj overflows float16" in done.err) == (1, True)


@pytest.mark.parametrize("bend", ["narrower", "empty"])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("refused/llama-dora", "magnitude"),
        ("refused/llama-lora_bias", "bias"),
        ("refused/llama-modules_to_save", "lm_head"),
        ("qwen3_moe-embeddings_with_base", "base_layer.weight"),
        ("refused/*-vision", r"visual.*lora_B"),
    ],
)
def test_every_other_tensor_is_held_against_the_model_too(name, key, bend, cli, tmp_path):
    found = case(name)
    key = next(name for name in found.tensors if re.search(key, name))
    bent = found.tensors[key].narrow(0 if "lora_B" in key else -1, 0, 1) if bend == "narrower" else torch.empty(0)
    done = cli(
        "convert", found.copy(tmp_path / "source", found.tensors | {key: bent}), tmp_path / "out", "--to", "peft"
    )
    assert (done.status, ("ZeRO-3" if bend == "empty" else "has shape") in done.err) == (1, True), done.err
