"""`inspect` and `models` as functions, and results in a notebook."""

import json
from xml.etree import ElementTree

import pytest
import torch

import lora_bridge
from lora_bridge.architectures.families import FAMILIES
from tests.support import case

QWEN = case("qwen3_moe-all")
SVG = "{http://www.w3.org/2000/svg}"


def in_a_notebook(result):
    return ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")


def test_the_function_gives_what_the_command_prints(cli):
    found = lora_bridge.inspect(QWEN, model=QWEN.base, spectrum=True)
    assert cli("inspect", QWEN, "--model", QWEN.base, "--spectrum").out.splitlines() == list(found.summary())
    assert json.loads(cli("inspect", QWEN, "--model", QWEN.base, "--json").out)["modules"] == found.modules
    assert json.loads(cli("models", "qwen3", "--json").out)["models"] == lora_bridge.models("qwen3")


def test_a_notebook_draws_the_spectrum_and_the_heat_map():
    found = lora_bridge.inspect(QWEN, model=QWEN.base, plot=True, spectrum=True)
    spectrum, heat_map = in_a_notebook(found).iter(f"{SVG}svg")
    assert len(spectrum.findall(f"{SVG}polyline")) == len(found.spectrum) > 3
    assert len(heat_map.findall(f"{SVG}rect")) == 2 * 4  # layers by experts


@pytest.mark.parametrize("operation", ["convert", "check", "diff", "models"])
def test_a_notebook_shows_what_the_command_prints(operation):
    adapter = lora_bridge.open_adapter(QWEN, model=QWEN.base)
    result = {
        "convert": lambda: lora_bridge.convert(adapter, to="peft"),
        "check": lambda: lora_bridge.check(adapter),
        "diff": lambda: lora_bridge.diff(adapter, adapter),
        "models": lambda: lora_bridge.models("llama"),
    }[operation]()
    assert "\n".join(result.summary()) in in_a_notebook(result).find("pre").text


def test_a_name_from_a_file_stays_text(tmp_path):
    tensors = QWEN.tensors | {"<img src=x>": next(iter(QWEN.tensors.values()))}
    page = in_a_notebook(lora_bridge.check(QWEN.copy(tmp_path, tensors)))
    assert [element.tag for element in page.iter()] == ["div", "pre"]
    assert "<img src=x>" in page.find("pre").text


def test_a_family_that_no_tool_has_judged_is_listed_as_unproved(monkeypatch):
    monkeypatch.setitem(FAMILIES, "brand_new", FAMILIES["llama"])
    row = lora_bridge.models("brand")["brand_new"]
    assert (row["merge"], row["peft"], "proved" in row.values()) == ("unproved", "unproved", False)


def test_every_saved_module_is_counted(tmp_path):
    found = case("llama-all")
    norms = {f"base_model.model.model.layers.{layer}.input_layernorm.weight": torch.ones(24) for layer in (0, 1)}
    folder = found.copy(tmp_path / "adapter", found.tensors | norms, modules_to_save=["input_layernorm"])
    assert str(lora_bridge.inspect(folder)).endswith("input_layernorm.weight and 1 more")
