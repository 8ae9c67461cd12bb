"""SGLang's own config, adapter, manager and memory pool as the judge, around a stand-in for the model."""

import pytest

import lora_bridge
from tests.judges import sglang_loader
from tests.serving.bent import bend, drop, export, outcome
from tests.support import assert_same_update, case, cases

SERVED = [found for found in cases() if not found.about["model"].startswith(("llama4", "gemma4"))]


def held(found, folder):
    return sglang_loader.updates(str(case(f"{found.about['model']}-all").base), str(folder))


@pytest.mark.parametrize("found", [found for found in SERVED if found.about["variant"] != "router"], ids=str)
def test_sglang_holds_exactly_the_sources_update(found, tmp_path):
    done, expected = export(found, "sglang", tmp_path / "out")
    # SGLang multiplies B by the scale in the adapter's own dtype.
    assert_same_update(held(found, done.path), expected, 4e-3 if "16" in found.about["variant"] else 1e-5)
    assert lora_bridge.check(done.path, consumer="sglang", model=found.base).verdict == "applied"
    assert lora_bridge.check(done.path, model=found.base).ok


def test_gpt_oss_with_an_a_each_for_gate_and_up(tmp_path):
    found = case("gpt_oss-all")
    pairs, config = lora_bridge.peft_to_megatron(found.tensors, found.config, model=found.base)
    pairs = {key: -value if "up_proj" in key else value for key, value in pairs.items()}  # (-B)(-A) is the same update
    lora_bridge.convert(lora_bridge.open_adapter(pairs, config, model=found.base), tmp_path / "out", to="sglang")
    assert_same_update(held(found, tmp_path / "out"), found.update)


@pytest.mark.parametrize("found", SERVED, ids=str)
def test_the_verdict_on_real_peft_files_is_what_sglang_does(found, tmp_path):
    folder = found.copy(tmp_path)  # it would read the fixture's update.safetensors too
    report = lora_bridge.check(folder, consumer="sglang", shapes_only=True, **found.hints)
    assert report.verdict == outcome(lambda: held(found, folder), found.update)


BENT = {
    "rsLoRA": ("llama-all", None, dict, {"use_rslora": True}, "misread"),
    "q without v": ("llama-all", None, drop("[kv]_proj"), {}, "refused"),
    "v without q": ("llama-all", None, drop("q_proj"), {}, "dropped"),
    "up without gate": ("llama-all", None, drop("gate_proj"), {}, "dropped"),
    "a regex": ("llama-all", None, dict, {"target_modules": ".*_proj"}, "refused"),
    "experts not enabled": ("qwen3_moe-all", "sglang", dict, {"target_modules": ["q_proj", "o_proj"]}, "dropped"),
    "an r that is not the tensors'": ("llama-all", None, dict, {"r": 8}, "refused"),
}


@pytest.mark.parametrize("name", BENT)
def test_the_verdict_on_bent_files_is_what_sglang_does(name, tmp_path):
    found, folder = bend(*BENT[name][:4], tmp_path)
    meant = {key: delta * (3**0.5 if name == "rsLoRA" else 1) for key, delta in found.update.items()}
    assert (
        lora_bridge.check(folder, consumer="sglang").verdict
        == outcome(lambda: held(found, folder), meant)
        == BENT[name][-1]
    )
