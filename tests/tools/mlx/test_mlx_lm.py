"""mlx-lm gives PEFT's logits with our export, and PEFT gives mlx-lm's with what that trained."""

import importlib
import shlex
import sys

import pytest

import lora_bridge
from lora_bridge.tools.mlx.model_types import MLX_MODELS
from tests.judges import mlx_lm_cpu, peft_loader, tiny_models
from tests.judges.laptop_models import CONFIGS, changed, gap, prompts, publish, train_on_all

pytestmark = pytest.mark.suite("mlx")

# mlx-lm has these only within their multimodal models.
MODELS = {name: config for name, config in CONFIGS.items() if name not in ("llama4", "qwen3_5", "qwen3_5_moe")}
REFUSED = {"deepseek_v3": r"kv_b_proj|gate\.weight", "glm4_moe": r"gate\.weight"}


def assert_same(in_mlx, in_peft, bare_in_mlx, bare_in_peft):
    bare, adapted, moved = gap(bare_in_mlx, bare_in_peft), gap(in_mlx, in_peft), gap(in_mlx, bare_in_mlx)
    print(f"gaps: bare {bare:.1e}, adapted {adapted:.1e}, moved {moved:.1e}")
    assert adapted < min(4 * bare + 1e-5, moved / 30)


def assert_applied(run, folder):
    done = lora_bridge.convert(run.adapter, folder, to="mlx", model=run.base.with_name("published"))
    base = mlx_lm_cpu.prepare_base(run.base.with_name("published"))
    adapted, bare = (mlx_lm_cpu.logits(base, adapter, prompts(run)) for adapter in (done.path, None))
    assert_same(adapted, run.logits, bare, run.logits_of(run.base_as_trained()))
    return done


def test_the_types_that_are_called_proved_are_those_run_here():
    assert {config["model_type"] for config in MODELS.values()} == {
        name for name, model in MLX_MODELS.items() if model.is_proved
    }


@pytest.mark.parametrize("name", MODELS)
def test_it_applies_every_matrix(name, tmp_path):
    run = train_on_all(MODELS[name], tmp_path, but=REFUSED.get(name, "^$"))
    assert lora_bridge.diff(run.adapter, assert_applied(run, tmp_path / "out").path).same


@pytest.mark.parametrize("only", ["experts", r"1\.mlp\.experts\.down|0\.self_attn\.q_proj"])
def test_some_modules_with_rslora_and_patterns(only, tmp_path):
    patterns = {"alpha_pattern": {"down_proj": 11}, "rank_pattern": {"q_proj": 5}}
    assert_applied(train_on_all(MODELS["qwen3_moe"], tmp_path, only, use_rslora=True, **patterns), tmp_path / "out")


def test_the_line_that_we_print_runs(tmp_path, monkeypatch, capsys):
    done = assert_applied(train_on_all(MODELS["llama"], tmp_path), tmp_path / "a 'b' $c")
    monkeypatch.setattr(sys, "argv", shlex.split(done.next_step))
    importlib.import_module(sys.argv[0]).main()
    assert "Generation:" in capsys.readouterr().out


def with_keys(*keys):
    return {"lora_parameters": {"rank": 3, "scale": 7.5, "dropout": 0.0, "keys": keys}}


TRAINED = {
    "dense": (MODELS["llama"], {}),
    "last layer": (MODELS["qwen3"], {"num_layers": 1}),
    "experts and all": (MODELS["qwen3_moe"], {}),
    "experts alone": (MODELS["qwen3_moe"], with_keys("mlp.switch_mlp.up_proj", "mlp.switch_mlp.down_proj")),
    "alternating experts": (MODELS["gpt_oss"], with_keys("mlp.experts.gate_proj", "mlp.experts.up_proj")),
    "hybrid": (MODELS["qwen3_5_moe_vl"], {}),
    "embedding and head": (MODELS["llama"], with_keys("model.embed_tokens", "lm_head")),
    "tied embedding": (changed(MODELS["llama"], tie_word_embeddings=True), with_keys("model.embed_tokens")),
    "dora": (MODELS["llama"], {"fine_tune_type": "dora"}),
}


@pytest.mark.parametrize("name", TRAINED)
def test_what_it_trained_goes_to_peft(name, tmp_path):
    config, settings = TRAINED[name]
    model, base = tiny_models.build(config), mlx_lm_cpu.prepare_base(publish(config, tmp_path / "base"))
    adapters = mlx_lm_cpu.train(base, tmp_path, **settings)
    done = lora_bridge.convert(adapters, tmp_path / "out", to="peft")
    in_peft = tiny_models.logits(peft_loader.load(model, done.path))
    assert_same(mlx_lm_cpu.logits(base, adapters), in_peft, mlx_lm_cpu.logits(base), tiny_models.logits(model))
