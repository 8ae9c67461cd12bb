"""`include` and `exclude` apply to what has been read whole, so they cannot change what the rest means."""

import pytest
from safetensors.torch import load_file, save_file

import lora_bridge
from tests.support import FIXTURES, assert_identical, case

QWEN = case("qwen3_moe-all")


@pytest.mark.parametrize("to", ["peft", "megatron"])
def test_layers_that_are_not_included_are_not_missing(to, tmp_path):
    source = lora_bridge.convert(QWEN, tmp_path, to=to, model=QWEN.base, tp=2 if to == "megatron" else None).path
    for file in source.glob("*.safetensors"):  # with no marker, nothing vouches for the layers
        save_file({key: value.clone() for key, value in load_file(file).items()}, file)
    including = lora_bridge.convert(source, to="peft", include=["layers.0"])
    excluding = lora_bridge.convert(source, to="peft", exclude=["layers.1"])
    assert_identical(including.tensors, excluding.tensors)
    assert set(including.notes) <= set(excluding.notes)


def test_half_of_a_module_whose_rows_were_permuted_across_both_halves():
    options = {"to": "sglang", "model": QWEN.base, "exclude": ["up_proj"]}
    found = lora_bridge.convert(FIXTURES / "written/v2/megatron-bridge", **options)
    assert_identical(found.tensors, lora_bridge.convert(QWEN, **options).tensors)
