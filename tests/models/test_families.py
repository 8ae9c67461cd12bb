import pytest
import torch

from lora_bridge import LoraBridgeError, open_adapter
from lora_bridge.models.families import FAMILIES, spec_of
from lora_bridge.models.parameters import shape_of
from tests.fixtures.real_configs import REAL_SIZES
from tests.judges import tiny_models
from tests.support import case, cases, read_json

OTHER_TOWERS = ("visual", "vision", "multi_modal", "audio")


@pytest.mark.parametrize("name", REAL_SIZES)
def test_the_spec_has_the_real_models_matrices(name):
    with torch.device("meta"):
        model = tiny_models.instantiate(REAL_SIZES[name])
    real = {
        key.removesuffix(".weight"): tuple(parameter.shape)
        for key, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.ndim > 1 and not any(word in key for word in (*OTHER_TOWERS, "conv1d", "_bias"))
    }
    # Both as it is published, and with the defaults and renames that transformers writes.
    for config in (REAL_SIZES[name], model.config.to_dict()):
        spec, ours = spec_of(config), {}
        for site in spec.sites:
            for leaf, layout in site.modules.items():
                matrix = (site.inputs, layout.rows) if site.transposed else (layout.rows, site.inputs)
                ours[spec.names.name(site, leaf)] = (site.experts, *matrix) if site.experts else matrix
        assert ours == real
        assert spec.tied == (model.get_input_embeddings().weight is model.get_output_embeddings().weight)


@pytest.mark.parametrize("name", REAL_SIZES)
def test_the_shape_of_every_tensor_of_the_real_model_is_known(name):
    with torch.device("meta"):
        model = tiny_models.instantiate(REAL_SIZES[name])
    real = {k: tuple(v.shape) for k, v in model.state_dict().items() if not any(word in k for word in OTHER_TOWERS)}
    spec = spec_of(REAL_SIZES[name])
    assert {key: shape_of(spec, spec.names.canonical(key)) for key in real} == real


def test_every_family_has_a_fixture_and_a_real_size():
    assert {read_json(found.base / "config.json")["model_type"] for found in cases("*-all-*")} == set(FAMILIES)
    assert {config["model_type"] for config in REAL_SIZES.values()} == set(FAMILIES)


def test_an_unknown_family_is_refused_with_the_known_ones():
    with pytest.raises(LoraBridgeError, match=r"(?s)'falcon'.*deepseek_v3.*qwen3_moe"):
        open_adapter(case("llama-all"), model={"model_type": "falcon"})
