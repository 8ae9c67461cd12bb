import re

import pytest
import torch
import transformers

from lora_bridge.architectures.derived import spec_of
from lora_bridge.architectures.derived.assembling import assemble
from lora_bridge.architectures.derived.building import inventory_of
from lora_bridge.architectures.families import FAMILIES
from lora_bridge.architectures.parameters import shape_of, weight_shape
from tests.fixtures.real_configs import REAL_SIZES
from tests.judges import tiny_models
from tests.support import cases, read_json

OTHER_TOWERS = ("visual", "vision", "multi_modal", "audio")


# The small Gemma 4 models: an embedding for each layer, layers that share keys, and an audio tower.
_SMALL = {"num_kv_shared_layers": 10, "use_double_wide_mlp": True}
MODELS = REAL_SIZES | {
    "gemma4_small": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "text_config": transformers.Gemma4TextConfig(**_SMALL).to_dict(),
        "vision_config": {"model_type": "gemma4_vision"},
        "audio_config": {"model_type": "gemma4_audio"},
    }
}


def matrices(spec):
    return {
        spec.names.name(site, leaf): weight_shape(site, rows.rows)
        for site in spec.sites
        for leaf, rows in site.modules.items()
    }


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_the_spec_has_the_real_models_matrices_and_all_that_a_derived_one_has(name):
    with torch.device("meta"):
        model = tiny_models.instantiate(MODELS[name])
    real = {
        key.removesuffix(".weight"): tuple(parameter.shape)
        for key, parameter in model.named_parameters(remove_duplicate=False)
        if parameter.ndim > 1 and not re.search(r"conv1d\.weight|_bias|positional_embedding_vlm|embedding_table", key)
    }
    derived = assemble(inventory_of(model), MODELS[name], "transformers")
    assert matrices(derived).items() <= real.items()
    # Both as it is published, and with the defaults and renames that transformers writes.
    for spec in map(spec_of, (MODELS[name], model.config.to_dict())):
        assert spec.source == "family" and matrices(spec) == real
        assert spec.tied == (model.get_input_embeddings().weight is model.get_output_embeddings().weight)


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_the_shape_of_every_tensor_of_the_real_model_is_known(name):
    with torch.device("meta"):
        model = tiny_models.instantiate(MODELS[name])
    real = {k: tuple(v.shape) for k, v in model.state_dict().items() if not any(word in k for word in OTHER_TOWERS)}
    spec = spec_of(MODELS[name])
    assert {key: shape_of(spec, key) for key in real} == real


def test_every_family_has_a_fixture_and_a_real_size():
    assert {read_json(found.base / "config.json")["model_type"] for found in cases("*-all-*")} == set(FAMILIES)
    assert {config["model_type"] for config in REAL_SIZES.values()} == set(FAMILIES)
