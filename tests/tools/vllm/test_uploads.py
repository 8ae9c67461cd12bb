"""The plug-in's workers in vLLM's engine: an upload must compute what the folder of the same adapter does."""

import asyncio

import pytest

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges import tiny_models, vllm_uploads
from tests.judges.vllm_bases import PROMPT, base_of
from tests.judges.vllm_engine import Engine, lora_flags
from tests.support import FIXTURES, case
from tests.surveys import vllm_proof
from tests.surveys.bases import save_base
from tests.tools.bent import export

pytestmark = pytest.mark.suite("vllm")


def assert_upload_is_as_folder(checkpoint, source, done, **flags):
    with Engine(checkpoint, **lora_flags(done.next_step)) as engine:
        from_folder, bare = engine.score(PROMPT, engine.load(done.path)), engine.score(PROMPT)
    with Engine(checkpoint, **lora_flags(done.next_step), **flags) as engine:
        uploaded = engine.score(PROMPT, asyncio.run(vllm_uploads.upload(engine, source)))
    assert (uploaded.logprobs - from_folder.logprobs).abs().max() < 1e-5
    assert (uploaded.logprobs - bare.logprobs).abs().max() > 0.01


@pytest.mark.sweep("gpt_oss")
@pytest.mark.parametrize("name", [*(f"{family}-all" for family in tiny_models.CONFIGS), "qwen3_moe-embeddings"])
def test_every_family(name, tmp_path):
    done, _ = export(case(name), "vllm", tmp_path / "out")
    assert_upload_is_as_folder(base_of(case(name).about["model"]).checkpoint, done.path, done)


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["nemotron_h", "minimax_m2", "granitemoe", "glm4"])
def test_derived_types(model_type, tmp_path):
    base = save_base(model_type, tmp_path / "base")
    sites = [site for site in base.spec.sites if site.experts or site.leaf in ("o_proj", "gate_up_proj")]
    vllm_proof.adapt(base, [(site, site.leaf) for site in sites], tmp_path / "source")
    done = lora_bridge.convert(tmp_path / "source", tmp_path / "out", to="vllm", model=base.checkpoint)
    assert_upload_is_as_folder(base.checkpoint, tmp_path / "source", done)


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe_vl"])
def test_fused_experts_in_a_server_that_takes_either_form(family, tmp_path):
    done, _ = export(case(f"{family}-all"), "vllm", tmp_path / "out")
    assert_upload_is_as_folder(base_of(family).checkpoint, done.path, done, enable_mixed_moe_lora_format=True)


def test_a_server_with_shared_outer_factors_takes_only_an_adapter_that_has_them(tmp_path):
    base, run = base_of("qwen3_moe").checkpoint, FIXTURES / "bridge/shared_outer"
    done = lora_bridge.convert(run, tmp_path / "out", to="vllm", model=base)
    assert_upload_is_as_folder(base, run, done, enable_moe_shared_loras=True)
    with (
        Engine(base, enable_lora=True, enable_moe_shared_loras=True) as engine,
        pytest.raises(LoraBridgeError, match="without --enable-moe-shared-loras"),
    ):
        asyncio.run(vllm_uploads.upload(engine, case("qwen3_moe-all").folder))
