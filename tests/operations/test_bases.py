"""Which base an adapter is for, what an output says of it, and what a merge takes from its folder."""

import json
import subprocess

import peft
import pytest
import torch
from safetensors.torch import save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import tiny_models
from tests.support import CONFIG, case, edit_json, files

LLAMA = case("llama-all")


def base_in(folder):
    return save_checkpoint(folder, published_tensors(LLAMA), LLAMA.base)


def naming(folder, name, **fields):
    edit_json(LLAMA.copy(folder) / CONFIG, base_model_name_or_path=str(name), **fields)
    return folder


def test_a_sum_of_adapters_for_two_bases_needs_the_one_that_is_meant(tmp_path):
    first = naming(tmp_path / "first", base_in(tmp_path / "base"))
    second = naming(tmp_path / "second", base_in(tmp_path / "other"))
    with pytest.raises(LoraBridgeError, match=r"(?s)different bases.*`model`"):
        lora_bridge.combine([second, first], to="peft")
    done = lora_bridge.combine([second, first], tmp_path / "sum", to="peft", weights=[1, 1], model=tmp_path / "base")
    merged = load_checkpoint(lora_bridge.merge(done.path, tmp_path / "merged").path)
    expected = {key: value + 2 * LLAMA.update.get(key, 0) for key, value in published_tensors(LLAMA).items()}
    assert done.config["base_model_name_or_path"] == str(tmp_path / "base")
    torch.testing.assert_close(merged, expected)


@pytest.mark.parametrize("consumer", ["vllm", "sglang"])
@pytest.mark.parametrize("changed", [[], [3, 17]], ids=["as in the base", "changed"])
def test_check_holds_a_saved_embedding_against_the_bases(changed, consumer, tmp_path):
    model = tiny_models.build("llama")
    model.save_pretrained(tmp_path / "base")
    model.model.embed_tokens.weight.data[changed] = 0.5
    lora = peft.LoraConfig(r=2, target_modules=["embed_tokens", "o_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    report = lora_bridge.check(tmp_path / "adapter", consumer=consumer, model=tmp_path / "base")
    assert report.verdict == ("dropped" if changed else "applied")
    assert "--exclude" not in (report.command or "")  # a conversion makes a pair of those rows
    assert lora_bridge.check(tmp_path / "adapter", consumer=consumer, model=model.config).verdict == "unproved"


@pytest.mark.parametrize("to", ["peft", "vllm", "mlx", "megatron-bridge"])
@pytest.mark.parametrize("copy", ["hub/models--owner--tiny/snapshots/0123abcd", "downloads/model"])
def test_a_local_copy_of_a_published_base_keeps_its_hub_id(copy, to, tmp_path):
    base, source = base_in(tmp_path / "some.user" / copy), naming(tmp_path / "source", "owner/tiny")
    done = lora_bridge.convert(source, tmp_path / "out", to=to, model=base)
    written = b"".join(files(done.path).values())
    assert b"owner/tiny" in written and b"some.user" not in written
    assert to != "vllm" or str(base) in done.next_step  # that line is for this machine


def test_a_base_that_is_known_to_be_another_is_named(tmp_path):
    source = naming(tmp_path / "source", "owner/tiny")
    cached = base_in(tmp_path / "hub/models--owner--tuned/snapshots/0123abcd")
    config = lora_bridge.convert(source, to="peft", model=cached).config
    assert (config["base_model_name_or_path"], config["revision"]) == ("owner/tuned", "0123abcd")
    merged = lora_bridge.merge(LLAMA.copy(tmp_path / "earlier", lora_alpha=1), tmp_path / "merged", model=cached).path
    assert lora_bridge.convert(source, to="peft", model=merged).config["base_model_name_or_path"] == str(merged)


def test_a_merged_folder_is_the_whole_model_and_only_that(tmp_path):
    base = base_in(tmp_path / "base")
    of_the_model = [
        *("README.md", "LICENSE", "modules.json", "additional_chat_templates/tool_use.jinja", "assets/a/b.png"),
        *("1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors", "original/params.json"),
    ]
    others = [
        *(".env", ".git/config", "assets/.secret", "training_args.bin", "optimizer.pt", "trainer_state.json"),
        *("train.log", "samples.jsonl", "runs/events.out.tfevents.1", "wandb/run/files/notes.txt"),
        *("checkpoint-5/config.json", "adapter/adapter_config.json", "adapter/README.md", "pytorch_model.bin"),
        *("original/consolidated.00.pth", "original/model.safetensors", "onnx/model.onnx", "metal/model.bin"),
    ]
    expected = {*files(base), *of_the_model, "lora_bridge_merges.json"}
    for name in (*of_the_model, *others):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(json.dumps({"name": name}))
    tiny_models.build("llama").save_pretrained(base / "bf16")
    merged = lora_bridge.merge(LLAMA, tmp_path / "merged", model=base).path
    assert files(merged).keys() == expected
    assert all(files(merged)[name] == files(base)[name] for name in of_the_model)
    plain = base_in(tmp_path / "plain")
    lora_bridge.merge(LLAMA, merged, model=plain, force=True)  # what the first merge copied is ours to delete
    assert files(merged).keys() == {*files(plain), "lora_bridge_merges.json"}


def test_two_copies_of_a_tied_weight_stay_equal(tmp_path):
    model = tiny_models.build(tiny_models.CONFIGS["llama"] | {"tie_word_embeddings": True}).bfloat16()
    model.config.save_pretrained(tmp_path / "base")
    save_file({key: value.clone() for key, value in model.state_dict().items()}, tmp_path / "base/model.safetensors")
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    trained = peft.get_peft_model(model.float(), lora)
    for parameter in (parameter for parameter in trained.parameters() if parameter.requires_grad):
        parameter.data += 1e-3
    merged = load_checkpoint(lora_bridge.merge(trained, tmp_path / "merged", model=tmp_path / "base").path)
    assert merged["lm_head.weight"].equal(merged["model.embed_tokens.weight"])
    assert not merged["lm_head.weight"].equal(load_checkpoint(tmp_path / "base")["lm_head.weight"])


def test_mlx_lm_is_given_the_chat_template_that_was_trained_with(tmp_path):
    source, template = case("qwen3-all").copy(tmp_path / "source"), '{{ "$(a)" }} \\ `b`\n'
    (source / "chat_template.jinja").write_text(template)
    line = lora_bridge.convert(source, tmp_path / "an adapter", to="mlx").next_step
    words = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {line}"], text=True).split("\0")
    assert words[-3:-1] == ["--chat-template-config", json.dumps({"chat_template": template})]
