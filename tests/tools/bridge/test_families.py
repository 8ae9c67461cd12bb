"""Each family in the model that Bridge's recipe builds: in by the printed lines, and out by the trainer's save.

These run on Bridge 0.8, and again on 0.6 and on the 0.5 line, which verl pins.
"""

import importlib.metadata
from types import SimpleNamespace

import peft
import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

import lora_bridge
from lora_bridge.megatron.model_types import table
from tests.fixtures import make_bridge
from tests.judges import (
    bridge_lora,
    bridge_model,
    derived_models,
    megatron_model,
    peft_loader,
    ranks,
    sparse_attention_model,
    tiny_models,
)
from tests.support import case, read_json, without

pytestmark = pytest.mark.suite("bridge")

IDS = torch.tensor(tiny_models.TOKENS)
RELEASE = importlib.metadata.version("megatron-bridge")
OTHER_RELEASE = "0.5.2" if RELEASE.startswith("0.8") else "0.8.0"
CONFIGS = tiny_models.CONFIGS | derived_models.CONFIGS
WITHOUT_RECIPE = [name for name, model in table().items() if not model.has_recipe]
# Those whose every module Bridge adapts. test_table.py runs the other types.
MODELS = [name for name in CONFIGS if not name.startswith(("llama4_vl", "gemma4"))]
SPARSE_ATTENTION = ("deepseek_v32", "glm_moe_dsa")
ONLY_ON_0_8 = (*SPARSE_ATTENTION, "kimi_k2", "nemotron_h_dense")  # the last two would show nothing new on 0.5


def base_of(name, folder):
    return derived_models.build(name) if name in derived_models.CONFIGS else tiny_models.build(folder / "base")


def adapted(name, folder, **lora):
    """The base, saved as it is published, and PEFT's logits with a seeded adapter, which PEFT saves too."""
    if name in derived_models.CONFIGS:
        derived_models.save_base(name, folder / "base")
        targets = derived_models.targets(name, r"(?<!gate\.weight)$")  # under TP, Bridge gets a router's LoRA wrong
        fields = {"r": 2, "lora_alpha": 5, **targets}
    else:
        found = case(f"{name}-all")
        # Bridge assumes that OLMoE has a key for each query head, as the published models do.
        config = read_json(found.base / "config.json") | ({"num_key_value_heads": 4} if name == "olmoe" else {})
        bridge_model.save_base(tiny_models.build(config), folder / "base")
        fields = {field: found.config[field] for field in ("r", "lora_alpha", "target_modules", "target_parameters")}
    with derived_models.with_all_of_mamba():
        model = peft.get_peft_model(base_of(name, folder), peft.LoraConfig(task_type="CAUSAL_LM", **fields | lora))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "lora_" in key:
                parameter.copy_(0.2 * tiny_models.seeded(key, parameter.shape))
    model.peft_config["default"].base_model_name_or_path = str(folder / "base")
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return tiny_models.logits(model.eval())


def build(folder, lines, layout):
    """The model with its LoRA, and `cfg.checkpoint`, after the lines have run on the recipe."""
    recipe, model_type = None, read_json(folder / "base" / "config.json")["model_type"]
    if model_type not in WITHOUT_RECIPE or model_type == sparse_attention_model.MODEL_TYPE:
        recipe = bridge_model.Recipe(folder / "base", **layout)
    model = recipe.model if recipe else SimpleNamespace(tensor_model_parallel_size=layout.get("tp", 1))
    cfg = SimpleNamespace(model=model, checkpoint=SimpleNamespace(save=str(folder / "run")))
    exec(lines, {"cfg": cfg} if "import" in lines else {"cfg": cfg, **bridge_lora.KINDS})
    plain = None if recipe else tiny_models.build(folder / "base")
    chunks = recipe.build() if recipe else megatron_model.build(plain, grouped=True, **layout)
    return bridge_lora.apply_peft(chunks, cfg.peft), vars(cfg.checkpoint)


def without_asserts(lines):
    """For seeing what the trainer does where they would have stopped it."""
    return "\n".join(line for line in lines.splitlines() if not line.startswith("assert"))


def resume(chunks, checkpoint):
    bridge_lora.resume(chunks, checkpoint["load"], with_optimizer=True, **without(checkpoint, "^load$"))


def assert_logits(found, expected, base):
    assert (found - expected).abs().max() < 1e-4
    assert (tiny_models.logits(base) - expected).abs().max() > 0.05


def test_every_type_that_has_no_recipe_is_run():
    assert {CONFIGS[name]["model_type"] for name in MODELS} >= set(WITHOUT_RECIPE) - {"llama4"} != set()


@pytest.mark.parametrize("name", [name for name in MODELS if RELEASE.startswith("0.8") or name not in ONLY_ON_0_8])
@pytest.mark.sweep("qwen3_5_moe")
def test_in_and_out(name, tmp_path):
    start = adapted(name, tmp_path)
    # Bridge's OLMoE fails under TP, and its Qwen3-VL then needs a GPU. The others' LoRA would mix tokens.
    mixes = name.startswith(("deepseek", "nemotron_h")) and not RELEASE.startswith("0.8")
    tp = 1 if mixes or name in ("olmoe", "qwen3_vl", "qwen3_vl_moe") else 2
    done = lora_bridge.convert(tmp_path / "adapter", tmp_path / "start", to="megatron-bridge", tp=tp)
    assert lora_bridge.check(done.path, consumer="megatron-bridge").verdict == "applied"
    assert any("no recipe" in note for note in done.notes) == (name in WITHOUT_RECIPE)
    layout = {"tp": tp, "ep": 2} if lora_bridge.open_adapter(done.path).adapts_experts else {"tp": tp}

    def run():
        chunks, checkpoint = build(tmp_path, done.next_step, layout)
        resume(chunks, checkpoint)
        logits = [megatron_model.logits(chunks, IDS).detach()]
        make_bridge.fill(chunks)  # with no knowledge of layouts, so a mistake that writing shares cannot cancel
        logits.append(megatron_model.logits(chunks, IDS).detach())
        bridge_lora.save(chunks, tmp_path / "run")
        if gathered := lora_bridge.from_megatron(chunks, model=tmp_path / "base"):
            lora_bridge.convert(gathered, tmp_path / "gathered", to="peft")
        lora_bridge.load_into_megatron(chunks, tmp_path / "adapter")
        return [*logits, megatron_model.logits(chunks, IDS).detach()]

    resumed, trained, loaded = ranks.launch(run, 2)[0]
    base = base_of(name, tmp_path)
    assert_logits(resumed, start, base)
    assert_logits(loaded, start, base)
    named = {"model": tmp_path / "base"} if name in WITHOUT_RECIPE else {}  # a recipe records the base
    lora_bridge.convert(tmp_path / "run", tmp_path / "saved", to="peft", **named)
    for folder in ("saved", "gathered"):
        with derived_models.with_all_of_mamba():
            model = peft_loader.load(base, tmp_path / folder, strict=False)
        assert_logits(tiny_models.logits(model), trained, base)


@pytest.mark.parametrize(
    ("name", "lora", "written", "layout"),
    [
        ("qwen3_moe", {}, {"rank": 10}, {"tp": 2, "ep": 2, "pp": 2}),
        ("qwen3_moe", {"layers_to_transform": [1]}, {"rank": 9}, {"ep": 2, "moe_grouped_gemm": False}),
        ("qwen3_moe", {}, {"layer_keys": "separate"}, {"moe_layer_freq": [1, 1]}),
        ("qwen3", {"target_modules": ["q_proj", "v_proj"]}, {}, {"pp": 2}),
        ("qwen3_5_moe_vl", {}, {"tp": 1}, {"pp": 2}),
    ],
    ids=str,
)
def test_verls_loader_and_other_layouts(name, lora, written, layout, tmp_path):
    expected = adapted(name, tmp_path, **lora)
    done = lora_bridge.convert(
        tmp_path / "adapter", tmp_path / "start", to="megatron-bridge", bridge_version=RELEASE, **written
    )

    def run():
        chunks, _ = build(tmp_path, done.next_step, layout)
        bridge_lora.load(chunks, done.path / "iter_0000001")
        return megatron_model.logits(chunks, IDS).detach()

    assert_logits(
        ranks.launch(run, megatron_model.world_size(**layout))[0], expected, tiny_models.build(tmp_path / "base")
    )


def test_the_other_numbering_is_refused_as_we_say_and_the_printed_command_mends_it(cli, tmp_path):
    expected = adapted("qwen3_5_moe", tmp_path)
    done = lora_bridge.convert(
        tmp_path / "adapter", tmp_path / "start", to="megatron-bridge", bridge_version=OTHER_RELEASE, tp=1
    )
    assert lora_bridge.check(done.path, consumer="megatron-bridge", bridge_version=RELEASE).verdict == "refused"
    (line,) = (line for line in done.next_step.splitlines() if line.startswith(f"# For {RELEASE[:3]}"))
    mended = cli(*line.partition(": lora-bridge ")[2].split()).out.partition("next:\n")[2]

    def run():
        with pytest.raises(AssertionError, match="this checkpoint is for"):
            build(tmp_path, done.next_step, {})
        with pytest.raises((CheckpointException, TypeError)):
            resume(*build(tmp_path, without_asserts(done.next_step), {}))
        chunks, checkpoint = build(tmp_path, mended, {})
        resume(chunks, checkpoint)
        return megatron_model.logits(chunks, IDS).detach()

    assert_logits(ranks.launch(run, 1)[0], expected, tiny_models.build(tmp_path / "base"))


@pytest.mark.parametrize("written_for", [None, "0.5.2", "0.8.0"])
@pytest.mark.parametrize("lora", [{}, {"target_modules": ["q_proj", "v_proj"], "target_parameters": None}], ids=str)
def test_the_verdict_is_what_the_trainer_does(written_for, lora, tmp_path):
    expected = adapted("qwen3_moe", tmp_path, **lora)
    done = lora_bridge.convert(
        tmp_path / "adapter", tmp_path / "start", to="megatron-bridge", bridge_version=written_for
    )

    def run():
        chunks, checkpoint = build(tmp_path, without_asserts(done.next_step), {})
        try:
            resume(chunks, checkpoint)
        except (TypeError, AttributeError):
            return "refused"
        return "applied" if (megatron_model.logits(chunks, IDS) - expected).abs().max() < 1e-4 else "misread"

    verdict = lora_bridge.check(done.path, consumer="megatron-bridge", bridge_version=RELEASE).verdict
    assert ranks.launch(run, 1) == [verdict]
    assert verdict == "applied" or f"# For {RELEASE[:3]}" in done.next_step


def test_the_verdict_on_the_trainers_own_save_is_what_it_does_on_resuming(tmp_path):
    adapted("qwen3_moe", tmp_path)
    done = lora_bridge.convert(tmp_path / "adapter", tmp_path / "start", to="megatron-bridge")

    def run():
        chunks, _ = build(tmp_path, done.next_step, {})
        make_bridge.fill(chunks)
        before = megatron_model.logits(chunks, IDS)
        bridge_lora.save(chunks, tmp_path / "run")
        bridge_lora.load(chunks, tmp_path / "run" / "iter_0000001")
        return "applied" if megatron_model.logits(chunks, IDS).equal(before) else "misread"

    (outcome,) = ranks.launch(run, 1)
    assert lora_bridge.check(tmp_path / "run", consumer="megatron-bridge", bridge_version=RELEASE).verdict == outcome


def test_spare_rank_can_learn(tmp_path):
    adapted("qwen3", tmp_path)
    done = lora_bridge.convert(tmp_path / "adapter", tmp_path / "start", to="megatron-bridge")

    def run():
        chunks, checkpoint = build(tmp_path, done.next_step, {})
        resume(chunks, checkpoint)
        megatron_model.backward(chunks, IDS)
        all_b = [value for key, value in chunks[0].named_parameters() if ".linear_out." in key]
        return any(not b.any(0).all() for b in all_b), all(b.grad.any(0).all() for b in all_b)

    assert ranks.launch(run, 1) == [(True, True)]
