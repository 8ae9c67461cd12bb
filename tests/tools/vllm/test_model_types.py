"""The table of vLLM's classes, and its engine on derived model types. `./dev servers` runs every proved type."""

import os

import pytest

from tests.judges.vllm_engine import Engine, Refused

# isort: split
import lora_bridge
from lora_bridge.architectures.families import FAMILIES
from lora_bridge.tools.vllm.model_types import PROVED, table
from tests.surveys import tables, vllm_proof, vllm_survey
from tests.surveys.bases import save_base
from tests.surveys.children import in_a_child

pytestmark = pytest.mark.suite("vllm")

DERIVED = sorted(PROVED.keys() - FAMILIES.keys())
SAMPLE = ["gemma3", "minimax_m2"]  # a tower and other prefixes; experts under older names, and a router


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["phi3", "nemotron_h", "qwen3_vl_moe", "gpt2", "InternLM2ForCausalLM"])
def test_a_row_is_what_the_survey_gives(name):
    assert tables.row(vllm_survey, name) == (table()[name], None)


@pytest.mark.parametrize("model_type", DERIVED if os.environ.get("ALL_MODEL_TYPES") else SAMPLE)
def test_the_engine_gives_pefts_log_probabilities(model_type, tmp_path):
    gap, runs = in_a_child(vllm_proof.run, model_type, tmp_path)
    print(model_type, f"bare gap {gap:.1e}", runs)
    tolerance = 3 * gap + 2e-5
    assert "layers" in runs and gap < 1e-4
    for part, run in runs.items():
        is_ignored = part == "router" and PROVED[model_type].ignores_router
        assert run.effect > 100 * tolerance, part
        assert (run.change if is_ignored else run.error) <= tolerance, part


def test_a_module_that_the_table_calls_dropped_has_no_effect(tmp_path):
    base, source = save_base("phi3", tmp_path / "base"), tmp_path / "source"
    adapted = vllm_proof.adapt(base, [(site, site.leaf) for site in base.spec.sites if site.leaf == "qkv_proj"], source)
    with Engine(base.checkpoint, enable_lora=True) as engine:
        scores = engine.score(vllm_proof.PROMPT, engine.load(source))
    assert scores.distance(base.model) < 1e-4 < 0.1 < scores.distance(adapted)
    assert lora_bridge.check(source, consumer="vllm", model=base.checkpoint).verdict == "dropped"
    with pytest.raises(lora_bridge.LoraBridgeError, match=r"cannot apply \S+qkv_proj"):
        lora_bridge.convert(source, to="vllm", model=base.checkpoint)


def test_a_fused_module_that_vllm_refuses_is_cut_for_it(tmp_path):
    base, source = save_base("glm4", tmp_path / "base"), tmp_path / "source"
    adapted = vllm_proof.adapt(base, [(site, site.leaf) for site in base.spec.sites if site.layer is not None], source)
    done = lora_bridge.convert(source, tmp_path / "cut", to="vllm", model=base.checkpoint)
    with Engine(base.checkpoint, enable_lora=True) as engine:
        cut = engine.score(vllm_proof.PROMPT, engine.load(done.path))
        with pytest.raises(Refused):
            engine.load(source)
    print(f"error {cut.distance(adapted):.1e}, effect {cut.distance(base.model):.1e}")
    assert cut.distance(adapted) < 1e-4 < 0.1 < cut.distance(base.model)
    verdicts = [lora_bridge.check(own, consumer="vllm", model=base.checkpoint).verdict for own in (source, done.path)]
    assert verdicts == ["refused", "applied"]
