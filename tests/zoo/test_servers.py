"""Exports and verdicts for derived model types, by the servers' tables. The servers themselves judge those tables."""

import pytest
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.support import assert_identical, edit_json
from tests.zoo.judging import train
from tests.zoo.shrinking import tiny_config


def trained_on(model_type, folder, *modules):
    return train(tiny_config(model_type), folder, lambda model: (list(modules), []))


def verdict(adapter, server, **options):
    return lora_bridge.check(adapter, consumer=server, **options).verdict


def test_a_class_with_no_lora_is_refused_with_a_way_out_that_works(tmp_path):
    trained = trained_on("gpt2", tmp_path, "c_attn")
    with pytest.raises(LoraBridgeError, match=r"(?s)no LoRA for a gpt2 model.*merge"):
        lora_bridge.convert(trained.adapter, to="vllm")
    assert verdict(trained.adapter, "vllm") == "refused"
    assert lora_bridge.merge(trained.adapter, tmp_path / "merged").path.is_dir()


@pytest.mark.parametrize(
    ("model_type", "module", "server", "expected"),
    [
        ("phi3", "gate_up_proj", "vllm", "applied"),
        ("phi3", "qkv_proj", "sglang", "unproved"),
        ("codegen", "qkv_proj", "vllm", "unproved"),
    ],
)
def test_a_matrix_of_no_known_role_is_exported_where_the_class_takes_it(model_type, module, server, expected, tmp_path):
    trained = trained_on(model_type, tmp_path, module)
    done = lora_bridge.convert(trained.adapter, tmp_path / "served", to=server)
    assert lora_bridge.diff(trained.adapter, done.path).same
    assert verdict(done.path, server) == expected
    assert any("no forward pass has proved" in note for note in done.notes) == (expected == "unproved")


@pytest.mark.parametrize("server", ["vllm", "sglang"])
def test_with_no_row_only_plain_modules_are_exported_and_none_is_applied(server, tmp_path):
    trained = trained_on("phi3", tmp_path, "qkv_proj", "down_proj")
    edit_json(trained.base / "config.json", model_type="remote", architectures=["RemoteForCausalLM"])
    with pytest.raises(LoraBridgeError, match=r"cannot apply \S+qkv_proj.*another order"):
        lora_bridge.convert(trained.adapter, to=server)
    done = lora_bridge.convert(trained.adapter, tmp_path / "served", to=server, exclude=["self_attn.qkv_proj"])
    assert any("nor is it on record" in note for note in done.notes)
    assert verdict(done.path, server) == "unproved"


def test_an_up_projection_with_no_gate_is_not_exported_to_sglang_unseen(tmp_path):
    trained = trained_on("nemotron", tmp_path, "up_proj")
    with pytest.raises(LoraBridgeError, match=r"cannot apply \S+up_proj.*no gate"):
        lora_bridge.convert(trained.adapter, to="sglang")


def test_remote_code_is_found_by_its_architecture(tmp_path):
    trained = trained_on("phi3", tmp_path, "down_proj")
    edit_json(trained.base / "config.json", model_type="remote", architectures=["OrionForCausalLM"])
    with pytest.raises(LoraBridgeError, match="no LoRA for a remote model"):
        lora_bridge.convert(trained.adapter, to="vllm")


def test_a_proof_holds_for_the_language_model_that_it_was_made_with(tmp_path):
    config = tiny_config("llava")
    for name, expected in (("llama", "applied"), ("granite", "unproved")):
        fields = config | {"text_config": tiny_config(name)}
        trained = train(fields, tmp_path / name, lambda model: (["o_proj"], []))
        done = lora_bridge.convert(trained.adapter, tmp_path / name / "served", to="vllm")
        assert verdict(done.path, "vllm") == expected


@pytest.mark.parametrize("model_type", ["granitemoe", "minimax_m2"])
def test_where_no_reload_has_been_run_a_stream_is_the_merged_checkpoint(model_type, tmp_path):
    trained = train(tiny_config(model_type), tmp_path)
    merged = load_file(lora_bridge.merge(trained.adapter, tmp_path / "merged").path / "model.safetensors")
    assert_identical(dict(refit.WeightStream(trained.base, trained.adapter)), merged)
    with pytest.raises(LoraBridgeError, match="with LoRA enabled are not known"):
        refit.WeightStream(trained.base, trained.adapter, lora_enabled=True)
    with pytest.raises(LoraBridgeError, match="checkpoint has no"):
        refit.WeightStream(trained.model.state_dict(), trained.adapter, model=trained.base)


def test_and_what_has_changed_is_sent_in_whole_layers(tmp_path):
    trained = trained_on("olmo2", tmp_path, "layers.1.self_attn.q_proj")
    sent = {tensor.name for tensor in refit.WeightStream(trained.base, trained.adapter, only_changed=True).metadata}
    assert sent == {name for name in trained.merged if name.startswith("model.layers.1.")}
