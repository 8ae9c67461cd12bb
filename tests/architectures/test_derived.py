"""Model types with no hand-written family. tests/zoo judges them all; these are the edges."""

import json
import os
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.architectures import derived
from lora_bridge.architectures.derived import spec_of
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import peft_loader
from tests.judges.tiny_models import CONFIGS
from tests.support import CONFIG, WEIGHTS, assert_same_update, case, edit_json, read_json, renamed, save_adapter
from tests.zoo import judging
from tests.zoo.shrinking import tiny_config


@pytest.mark.stress
def test_a_type_that_transformers_lacks_is_found_by_its_architectures():
    config = CONFIGS["deepseek_v3"]
    assert spec_of(config | {"model_type": "kimi_k2"}).sites == spec_of(config).sites


@pytest.mark.stress
def test_remote_code_is_never_run_and_the_headers_describe_the_model(tmp_path):
    found = case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6")
    before = published_tensors(found, stacked=False)
    fields = {"model_type": "novel", "architectures": ["NovelForCausalLM"], "auto_map": {"AutoConfig": "novel.Config"}}
    base = save_checkpoint(tmp_path / "base", before, found.base, **fields)
    (base / "novel.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert lora_bridge.check(found, model=base).ok
    assert lora_bridge.check(found, model=base, consumer="peft").verdict == "unproved"
    shards = lora_bridge.convert(found, tmp_path / "shards", to="megatron", model=base, ep=2).path
    back = lora_bridge.convert(shards, tmp_path / "back", to="peft").path
    assert load_file(back / WEIGHTS).keys() == found.tensors.keys()
    after = load_checkpoint(lora_bridge.merge(back, tmp_path / "merged").path)
    expected = load_file(found.folder / "update.safetensors")
    assert_same_update({name: after[name] - before[name] for name in expected}, expected)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel"}, "has no model type 'novel'"),
        ({"model_type": "novel", "transformers_version": "99.0.0"}, "from 99.0.0, which is newer"),
        ({"model_type": "phi3", "hidden_size": "wide"}, "cannot build this phi3 model .*hidden_size"),
        ({"model_type": 3}, "model_type is 3"),
    ],
)
def test_a_config_that_gives_no_model_gets_its_reason_in_a_line(config, message):
    with pytest.raises(LoraBridgeError, match=message) as refusal:
        spec_of(config)
    assert "\n" not in refusal.value.findings[0].problem


@pytest.mark.parametrize(
    "fields",
    [
        {"num_hidden_layers": 10**6},
        {"text_config": {"n_layer": 10**6}},
        {"vision_config": {"depth": 10**6}},
        {"hidden_size": 2**30},
        {"num_local_experts": 10**6},
        {"num_local_experts": 16_000, "num_hidden_layers": 1000},
    ],
)
def test_the_limits_hold_before_anything_is_built(fields, monkeypatch):
    monkeypatch.delattr(derived, "derive")
    with pytest.raises(LoraBridgeError, match=r"at most|limit"):
        spec_of({"model_type": "granitemoe", **fields})


def test_transformers_is_imported_only_for_a_derived_spec_that_is_not_cached(tmp_path):
    configs = [*CONFIGS.values(), tiny_config("gpt2")]
    spec_of(configs[-1])
    (tmp_path / "configs.json").write_text(json.dumps(configs))
    script = (
        "import json, sys; from lora_bridge.architectures.derived import spec_of\n"
        "specs = list(map(spec_of, json.load(open(sys.argv[1]))))\n"
        "print(specs[-1].source, {'torch', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "configs.json"], capture_output=True, text=True)
    assert done.stdout == "transformers set()\n", done.stderr


def test_a_damaged_cache_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config = tiny_config("phi3")
    sites = spec_of(config).sites
    (file,) = (tmp_path / "lora_bridge").iterdir()
    file.write_bytes(file.read_bytes()[:100])
    assert spec_of(config).sites == sites


def test_only_what_needs_a_split_that_is_not_known_is_refused(tmp_path):
    trained = judging.train(tiny_config("phi3"), tmp_path)
    with pytest.raises(LoraBridgeError, match=r"how Megatron holds layers\.0\.self_attn\.\w+ is not known"):
        lora_bridge.convert(trained.adapter, tmp_path / "out", to="megatron", tp=2)
    known = {"exclude": ["self_attn", "gate_up_proj", "lm_head"]}
    shards = lora_bridge.convert(trained.adapter, tmp_path / "out", to="megatron", tp=2, pp=3, **known).path
    assert lora_bridge.diff(trained.adapter, shards, **known).same


@pytest.fixture(scope="module")
def gateless(tmp_path_factory):
    return judging.train(tiny_config("nemotron_h"), tmp_path_factory.mktemp("gateless"))


def test_experts_with_no_gate_that_are_nested_the_other_way_are_not_taken_for_transposed(gateless, tmp_path):
    def other_wrapper(match):
        return "experts.lora" if match[1] else "experts.base_layer.lora"

    tensors = renamed(load_file(gateless.adapter / WEIGHTS), r"experts\.(base_layer\.)?lora", other_wrapper)
    source = save_adapter(tmp_path, tensors, read_json(gateless.adapter / CONFIG))
    with pytest.raises(LoraBridgeError, match="not nested as PEFT nests them"):
        lora_bridge.open_adapter(source)
    edit_json(source / CONFIG, target_parameters=None)
    with pytest.raises(LoraBridgeError, match="nothing settles which of the experts' parameters"):
        lora_bridge.open_adapter(source)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen2_vl", "gpt2"])
def test_convolutions_and_other_embeddings_convert_and_merge(model_type, tmp_path):
    def targets(model):
        kinds, tied = (torch.nn.Conv3d, torch.nn.Embedding), model.get_input_embeddings()
        return [name for name, own in model.named_modules() if isinstance(own, kinds) and own is not tied], []

    trained = judging.train(tiny_config(model_type), tmp_path, targets)
    judging.judge_conversion(trained, tmp_path)
    judging.judge_merge(trained, tmp_path)


def test_a_tower_that_the_config_does_not_describe_converts_and_merges(tmp_path):
    found = case("refused/*-vision")
    model = read_json(found.base / "config.json") | {"vision_config": None}
    done = lora_bridge.convert(found, tmp_path / "out", to="peft", model=model)
    assert load_file(done.path / WEIGHTS).keys() == found.tensors.keys()
    assert any("does not give its shape" in note for note in done.notes)
    before = published_tensors(found)
    base = save_checkpoint(tmp_path / "base", before, found.base, vision_config={})
    after = load_checkpoint(lora_bridge.merge(found, tmp_path / "merged", model=base).path)
    expected = peft_loader.updates(found.base, found.folder)
    assert_same_update({name: after[name] - before[name] for name in expected}, expected)


def test_the_command_lists_types_by_a_word(cli):
    header, *rows = (re.split("  +", line) for line in cli("models", "Qwen3-Next").out.splitlines())
    assert dict(zip(header, *rows, strict=True)) == {
        "model_type": "qwen3_next",
        **json.loads(cli("models", "--json").out)["models"]["qwen3_next"],
    }
    assert dict(zip(header, *rows, strict=True)).items() >= {"kind": "MoE", "vllm": "proved", "art": "refused"}.items()
    assert "no model type" in cli("models", "zzz").out


def test_the_cache_forgets_an_unknown_type_when_transformers_gains_models_at_the_same_version(tmp_path, monkeypatch):
    tables = tmp_path / "transformers/models/auto"
    tables.mkdir(parents=True)
    (tables / "modeling_auto.py").touch()
    installed = SimpleNamespace(origin=tmp_path / "transformers/__init__.py")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("importlib.util.find_spec", lambda _: installed)
    config = tiny_config("phi3")
    spec_of(config)
    (file,) = (tmp_path / "lora_bridge").iterdir()
    file.write_text("{}")  # the answer for a type that transformers lacks
    with pytest.raises(LoraBridgeError, match="has no model type"):
        spec_of(config)
    os.utime(tables / "modeling_auto.py", (0, 0))
    assert spec_of(config).source == "transformers"


def test_threads_derive_side_by_side_and_the_process_keeps_its_settings(tmp_path, monkeypatch):
    def settings():
        return dict(os.environ), constants.HF_HUB_OFFLINE, transformers.logging.get_verbosity(), [*warnings.filters]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    configs, seen = [tiny_config("phi3") | {"num_hidden_layers": layers} for layers in (1, 2, 3, 4)], []
    before = settings()
    with ThreadPoolExecutor(4) as pool:
        specs = [pool.submit(spec_of, config) for config in configs]
        while wait(specs, timeout=0.002).not_done:
            seen.append(settings() == before)
    assert [len({site.layer for site in spec.result().sites} - {None}) for spec in specs] == [1, 2, 3, 4]
    assert seen and all(seen)
