"""What the table of Megatron's models means to a user who has no Bridge. tests/tools/bridge holds it against Bridge."""

import pytest

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.architectures.derived import spec_of
from lora_bridge.megatron.model_types import table
from lora_bridge.megatron.names import find_module
from tests import mock_hub
from tests.checkpoints import published_tensors, save_checkpoint
from tests.support import CONFIG, FIXTURES, case, copy_tree, read_json
from tests.zoo import judging
from tests.zoo.shrinking import tiny_config

GEMMA = case("gemma4-all")
NEWEST = {"to": "megatron-bridge", "bridge_version": "0.8"}


def test_the_newest_release_has_most_of_its_types_and_their_experts():
    rows = {name: row for name, row in table().items() if "0.8" in row.releases and row.has_recipe and " " not in name}
    proved = [name for name, row in rows.items() if row.releases["0.8"] == "proved"]
    assert len(rows) >= 50 and len(proved) >= 33
    assert [name for name in proved if "experts_out" in rows[name].unknown] == ["ernie4_5_vl_moe"]


@pytest.mark.parametrize("model_type", ["kimi_k25", "sarvam_mla"])
def test_a_type_whose_language_model_is_a_proved_ones_is_written_as_unproved(model_type, tmp_path):
    config = tiny_config(model_type)
    spec = spec_of(config)
    known = {spec.names.name(site, leaf) for site in spec.sites if find_module(spec, site) for leaf in site.modules}
    trained = judging.train(
        config, tmp_path, lambda model: [sorted(known.intersection(names)) for names in judging.targets_of(model)]
    )
    done = lora_bridge.convert(trained.adapter, tmp_path / "start", model=trained.base, **NEWEST)
    assert any("unproved" in note for note in done.notes)
    assert lora_bridge.check(done.path, consumer="megatron-bridge", bridge_version="0.8").verdict == "unproved"
    assert lora_bridge.diff(done.path, trained.adapter, model=trained.base).same
    assert f"'{table()[model_type].prefix}decoder.layers.*.mlp.experts.*linear_fc1'" in done.next_step


def test_a_type_that_has_only_remote_code(tmp_path):
    found = case("qwen2-all")
    base = save_checkpoint(tmp_path / "base", published_tensors(found), found.base, model_type="mimo", architectures=[])
    done = lora_bridge.convert(found, tmp_path / "start", model=base, **NEWEST)
    assert lora_bridge.diff(done.path, found, model=base).same


def test_a_release_that_lacks_the_type_names_those_that_have_it(tmp_path):
    trained = judging.train(tiny_config("beam"), tmp_path)
    with pytest.raises(LoraBridgeError, match=r"(?s)0\.5 has no beam model.*Train with 0\.8"):
        lora_bridge.convert(trained.adapter, tmp_path / "start", model=trained.base, to="verl", exclude=["lm_head"])


def test_attention_is_refused_where_some_layers_have_a_kind_that_no_rule_fits(tmp_path):
    adapter = lora_bridge.open_adapter(GEMMA, model=GEMMA.base, include=["layers.0.self_attn.q_proj"])
    done = lora_bridge.convert(adapter, to="peft")
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = read_json(GEMMA.base / "config.json") | layers | {"num_kv_shared_layers": 2, "per_layer_config": None}
    adapter = lora_bridge.open_adapter(done.tensors, done.config, model=model, allow=["missing-layers"])
    with pytest.raises(LoraBridgeError, match=r'(?s)layers\.2\.self_attn\.q_proj is not known.*exclude=\["self_attn'):
        lora_bridge.convert(adapter, tmp_path / "start", **NEWEST)


def test_a_trainers_export_of_a_module_with_a_norm_after_it_is_refused(tmp_path):
    """An imitation: Gemma 4's adapter in the place of the export in a real run of verl."""
    run = copy_tree(FIXTURES / "runs/verl_tp2_ep2/run", tmp_path / "run")
    export = next(run.rglob(CONFIG)).parent
    GEMMA.copy(export)
    with pytest.raises(LoraBridgeError, match=r'(?s)after a norm.*exclude=\["o_proj"\]'):
        lora_bridge.open_adapter(export, model=GEMMA.base, source_alpha=GEMMA.config["lora_alpha"])


def test_models_takes_a_folder_and_a_hub_id_and_shows_each_release(cli, tmp_path):
    with mock_hub.serving(tmp_path / "cache") as hub:
        found = [lora_bridge.models(model) for model in (GEMMA.base, hub.upload("someone/base", GEMMA.base))]
    assert found[0] == found[1] == {"gemma4_text": lora_bridge.models()["gemma4_text"]}
    assert found[0]["gemma4_text"]["megatron-bridge"] == "in part"
    assert lora_bridge.models("beam")["beam"]["megatron-bridge 0.5"] == "refused"
    assert "gemma4_text" in cli("models", GEMMA.base).out
