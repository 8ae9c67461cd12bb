"""llama-server, started by the line that we print, gives PEFT's log-probabilities."""

from dataclasses import replace

import pytest

import lora_bridge
from lora_bridge.tools.gguf import ARCHITECTURES
from tests.judges import llama_cpp
from tests.judges.laptop_models import CONFIGS, gap, prompts, train_on_all

pytestmark = pytest.mark.suite("llama-cpp")

NEVER_APPLIED = {"deepseek_v3": "q_a_proj|q_b_proj|kv_a_proj|lm_head", "gemma4_small": "model_projection|tokens_per"}
REFUSED = NEVER_APPLIED | {
    "deepseek_v3": f"{NEVER_APPLIED['deepseek_v3']}|kv_b_proj",
    "glm4_moe": r"o_proj|down_proj\.weight",
}


def gaps(run, folder, **options):
    """From PEFT's: of the bare models, and of the adapted ones. Then how far llama.cpp's adapter moved its own."""
    done = lora_bridge.convert(run.adapter, folder, to="gguf", **options)
    llama_cpp.convert_base(run.base.with_name("published"), run.base / "BASE.gguf")
    with llama_cpp.server(done.next_step, run.base) as client:
        adapted, bare = (
            llama_cpp.log_probabilities(client, prompts(run), run.logits.shape[-1], bare) for bare in (False, True)
        )
    found = gap(bare, run.logits_of(run.base_as_trained())[:, -1]), gap(adapted, run.logits[:, -1]), gap(adapted, bare)
    print("gaps: bare {:.1e}, adapted {:.1e}, moved {:.1e}".format(*found))
    return found


def assert_applied(run, folder, rounding=1e-5, **options):
    bare, adapted, moved = gaps(run, folder, **options)
    assert adapted < min(4 * bare + rounding, moved / 30)


def test_the_types_that_are_called_proved_are_those_run_here():
    proved = {name for name, architecture in ARCHITECTURES.items() if architecture.is_proved}
    assert proved == {config["model_type"] for config in CONFIGS.values()}


@pytest.mark.parametrize("name", CONFIGS)
def test_every_matrix(name, tmp_path):
    assert_applied(train_on_all(CONFIGS[name], tmp_path, but=REFUSED.get(name, "^$")), tmp_path / "out")


@pytest.mark.parametrize("only", ["experts", "experts|self_attn"])
def test_fused_experts_with_rslora_and_patterns(only, tmp_path):
    patterns = {"alpha_pattern": {"down_proj": 11}, "rank_pattern": {"q_proj": 5}}
    assert_applied(train_on_all(CONFIGS["qwen3_moe"], tmp_path, only, use_rslora=True, **patterns), tmp_path / "out")


@pytest.mark.parametrize(("dtype", "rounding"), [("float16", 5e-3), ("bfloat16", 4e-2)])
def test_half_precision_in_a_folder_with_an_odd_name(dtype, rounding, tmp_path):
    run = train_on_all(CONFIGS["qwen3_moe"], tmp_path, but=r"gate\.weight")
    assert_applied(run, tmp_path / """a, "b" 'c' $(d)\ne""", rounding, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "fault"), [("llama", {"pairs_rotary_rows": False}), ("qwen3_5", {"tiles_value_heads": False})]
)
def test_the_judge_sees_a_wrong_order(name, fault, tmp_path, monkeypatch):
    model_type = CONFIGS[name]["model_type"]
    monkeypatch.setitem(ARCHITECTURES, model_type, replace(ARCHITECTURES[model_type], **fault))
    _, adapted, _ = gaps(train_on_all(CONFIGS[name], tmp_path), tmp_path / "out")
    assert adapted > 0.05


@pytest.fixture
def nothing_refused(monkeypatch):
    monkeypatch.setattr("lora_bridge.tools.gguf.unsupported", lambda *_: None)


@pytest.mark.parametrize(
    ("name", "only"), [("deepseek_v3", NEVER_APPLIED["deepseek_v3"]), ("gemma4_small", "model_proj")]
)
def test_what_we_refuse_would_load_and_do_nothing(name, only, tmp_path, nothing_refused):
    _, adapted, moved = gaps(train_on_all(CONFIGS[name], tmp_path, only), tmp_path / "out")
    assert moved == 0 and adapted > 0.05


def test_what_we_refuse_on_glm_would_abort_it(tmp_path, nothing_refused, capfd):
    with pytest.raises(AssertionError, match="did not start"):
        gaps(train_on_all(CONFIGS["glm4_moe"], tmp_path, "o_proj"), tmp_path / "out")
    assert "GGML_OP_MUL_MAT" in capfd.readouterr().err
