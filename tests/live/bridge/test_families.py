"""Each family in the model that Bridge's recipe builds: in by the printed lines, and out by the trainer's save.

These run on Bridge 0.8, and again on the 0.5 line, which verl pins.
"""

import importlib.metadata
from types import SimpleNamespace

import peft
import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

import lora_bridge
from lora_bridge.formats.megatron.bridge.releases import WITHOUT_RECIPE
from lora_bridge.formats.megatron.names import FAMILIES
from tests.fixtures import make_bridge
from tests.judges import bridge_lora, bridge_model, megatron_model, peft_loader, ranks, tiny_models
from tests.support import case, read_json, without

IDS = torch.tensor(tiny_models.TOKENS)
RELEASE = importlib.metadata.version("megatron-bridge")
OTHER_RELEASE = "0.5.2" if RELEASE.startswith("0.8") else "0.8.0"
MODELS = [name for name, config in tiny_models.CONFIGS.items() if config["model_type"] in FAMILIES]


def adapted(name, folder, **lora):
    """The base, saved as it is published, and PEFT's logits with a seeded adapter, which PEFT saves too."""
    found = case(f"{name}-all")
    # Bridge assumes that OLMoE has a key for each query head, as the published models do.
    config = read_json(found.base / "config.json") | ({"num_key_value_heads": 4} if name == "olmoe" else {})
    bridge_model.save_base(tiny_models.build(config), folder / "base")
    fields = {field: found.config[field] for field in ("r", "lora_alpha", "target_modules", "target_parameters")}
    model = peft.get_peft_model(tiny_models.build(config), peft.LoraConfig(task_type="CAUSAL_LM", **fields | lora))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "lora_" in key:
                parameter.copy_(0.2 * tiny_models.seeded(key, parameter.shape))
    model.peft_config["default"].base_model_name_or_path = str(folder / "base")
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return tiny_models.logits(model.eval())


def build(folder, lines, layout):
    """The model with its LoRA, and `cfg.checkpoint`, after the lines have run on the recipe."""
    recipe = None
    if read_json(folder / "base" / "config.json")["model_type"] not in WITHOUT_RECIPE:
        recipe = bridge_model.Recipe(folder / "base", **layout)
    model = recipe.model if recipe else SimpleNamespace(tensor_model_parallel_size=layout.get("tp", 1))
    cfg = SimpleNamespace(model=model, checkpoint=SimpleNamespace())
    exec(lines, {"cfg": cfg, **bridge_lora.KINDS})
    plain = None if recipe else tiny_models.build(folder / "base")
    chunks = recipe.build() if recipe else megatron_model.build(plain, grouped=True, **layout)
    return bridge_lora.apply_peft(chunks, cfg.peft), vars(cfg.checkpoint)


def resume(chunks, checkpoint):
    bridge_lora.resume(chunks, checkpoint["load"], **without(checkpoint, "^load$"))


def assert_logits(found, expected, base):
    assert (found - expected).abs().max() < 1e-4
    assert (tiny_models.logits(base) - expected).abs().max() > 0.05


def test_every_family_that_megatron_has_is_run():
    assert {tiny_models.CONFIGS[name]["model_type"] for name in MODELS} == FAMILIES


@pytest.mark.parametrize("name", MODELS)
def test_in_and_out(name, tmp_path):
    start = adapted(name, tmp_path)
    done = lora_bridge.convert(
        tmp_path / "adapter", tmp_path / "start", to="megatron-bridge", tp=2, bridge_version=RELEASE
    )
    assert lora_bridge.check(done.path, consumer="megatron-bridge", bridge_version=RELEASE).verdict == "applied"
    assert any("no recipe" in note for note in done.notes) == (name in WITHOUT_RECIPE)
    layout = {"tp": 2, "ep": 2} if "experts" in str(case(f"{name}-all").config) else {"tp": 2}
    if name in ("olmoe", "qwen3_vl_moe"):  # Bridge's OLMoE fails under TP, and its Qwen3-VL then needs a GPU
        del layout["tp"]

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
    base = tiny_models.build(tmp_path / "base")
    assert_logits(resumed, start, base)
    assert_logits(loaded, start, base)
    named = {"model": tmp_path / "base"} if name in WITHOUT_RECIPE else {}  # a recipe records the base
    lora_bridge.convert(tmp_path / "run", tmp_path / "saved", to="peft", **named)
    for folder in ("saved", "gathered"):
        assert_logits(tiny_models.logits(peft_loader.load(base, tmp_path / folder, strict=False)), trained, base)


@pytest.mark.parametrize(
    ("name", "lora", "written", "layout"),
    [
        ("qwen3_moe", {}, {"rank": 10}, {"tp": 2, "ep": 2, "pp": 2}),
        ("qwen3_moe", {"layers_to_transform": [1]}, {"rank": 9}, {"ep": 2, "moe_grouped_gemm": False}),
        ("qwen3_moe", {}, {"layer_keys": "separate"}, {"moe_layer_freq": [1, 1]}),
        ("qwen3", {"target_modules": ["q_proj", "v_proj"]}, {}, {"pp": 2}),
        ("qwen3_5_moe_vl", {}, {}, {"pp": 2}),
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
        tmp_path / "adapter", tmp_path / "start", to="megatron-bridge", bridge_version=OTHER_RELEASE
    )
    assert lora_bridge.check(done.path, consumer="megatron-bridge", bridge_version=RELEASE).verdict == "refused"
    (line,) = (line for line in done.next_step.splitlines() if line.startswith(f"# For {RELEASE[:3]}"))
    mended = cli(*line.partition(": lora-bridge ")[2].split()).out.partition("next:\n")[2]

    def run():
        with pytest.raises((CheckpointException, TypeError)):
            resume(*build(tmp_path, done.next_step, {}))
        chunks, checkpoint = build(tmp_path, "\n".join(map(str.strip, mended.splitlines())), {})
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
        chunks, checkpoint = build(tmp_path, done.next_step, {})
        try:
            resume(chunks, checkpoint)
        except (TypeError, AttributeError):
            return "refused"
        return "applied" if (megatron_model.logits(chunks, IDS) - expected).abs().max() < 1e-4 else "misread"

    verdict = lora_bridge.check(done.path, consumer="megatron-bridge", bridge_version=RELEASE).verdict
    assert ranks.launch(run, 1) == [verdict]
    assert (verdict == "applied") == (f"# For {RELEASE[:3]}" not in done.next_step)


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
