"""The Python interface as an editor and a newcomer meet it."""

import inspect
import re
from importlib.metadata import version
from typing import Annotated, Unpack

import peft
import pytest
import torch
import typer

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from lora_bridge.cli.app import with_flags
from lora_bridge.conversion.options import ConvertOptions, Option, ReadOptions, declarations, pick
from lora_bridge.conversion.public import public
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import megatron_model, peft_loader, ranks, tiny_models
from tests.support import ROOT, assert_identical, assert_same_update, case, files, without

QWEN, LLAMA = case("qwen3_moe-all"), case("llama-all")
EXPORTED = [getattr(module, name) for module in (lora_bridge, refit) for name in module.__all__]
FUNCTIONS = [*filter(inspect.isfunction, EXPORTED), refit.WeightStream, refit.LiveWeights, refit.BlockMajorK]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_every_argument_is_spelled_out_and_described_and_there_is_an_example(function):
    parameters = inspect.signature(function).parameters
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    described = re.findall(
        r"^    ([\w, ]+):",
        inspect.getdoc(function).replace(",\n    ", ", ").split("Args:")[1].split("\n\n")[0],
        re.MULTILINE,
    )
    assert sorted(", ".join(described).split(", ")) == sorted(parameters)
    assert ">>> " in function.__doc__


def test_a_new_option_needs_only_its_declaration(monkeypatch):
    class Extended(ReadOptions, total=False):
        depth: Annotated[int | None, Option("How deep, with `lossy`.", "above 0", lambda value: value > 0)]

    @public
    def dig(**options: Unpack[Extended]):
        """Args:
        **options: Those of `Extended`.
        """
        return pick(Extended, options)

    assert dig(depth=2, exclude="a", model=None) == {"depth": 2, "exclude": ("a",)}
    assert "depth: How deep" in dig.__doc__
    with pytest.raises(LoraBridgeError, match="`depth` must be above 0"):
        dig(depth=0)
    app = typer.Typer()
    app.command()(with_flags(lambda **options: None, dig))
    helps = {parameter.opts[0]: parameter.help for parameter in typer.main.get_command(app).params}
    assert helps["--depth"] == "How deep, with --lossy."


@pytest.mark.parametrize(
    "call",
    [
        lambda: lora_bridge.convert(LLAMA, to="peft", modle=LLAMA.base),
        lambda: lora_bridge.check(LLAMA, rank=2),
        lambda: lora_bridge.peft_to_megatron(LLAMA.tensors, LLAMA.config, tp=2),
        lambda: lora_bridge.load_into_megatron([], LLAMA, base=LLAMA.base),
    ],
)
def test_an_unknown_keyword_raises(call):
    with pytest.raises(TypeError, match="unexpected keyword"):
        call()


def test_the_version(cli):
    assert cli("--version").out.strip() == lora_bridge.__version__ == version("lora-bridge")


@pytest.mark.parametrize(
    "command", [[], ["inspect"], ["check"], ["convert"], ["diff"], ["merge"], ["push"], ["verify"]], ids=str
)
def test_help_shows_no_value_for_a_switch(command, cli):
    text = cli(*command, "--help").out
    assert "--help" in text and "bool" not in text.lower()


@pytest.mark.parametrize(
    ("found", "keywords", "flags", "in_python", "in_the_command"),
    [
        (QWEN, {"rank": 1}, "--rank 1", "pass lossy=True", "pass --lossy"),
        (case("qwen3_moe-all_linear"), {}, "", 'exclude=["mlp.gate"]', "--exclude mlp.gate"),
        (QWEN, {"tp": 2}, "--tp 2", '`tp` has no meaning for to="vllm"', "--tp has no meaning for --to vllm"),
        (QWEN, {"alpha": 1e-9, "dtype": "fp16"}, "--alpha 1e-9 --dtype fp16", 'dtype="float32"', "--dtype float32"),
    ],
)
def test_advice_names_the_keyword_in_python_and_the_flag_in_the_command(
    found, keywords, flags, in_python, in_the_command, tmp_path, cli
):
    with pytest.raises(LoraBridgeError) as refusal:
        lora_bridge.convert(found, tmp_path, to="vllm", model=found.base, **keywords)
    assert in_python in str(refusal.value) and "--" not in str(refusal.value)
    assert in_the_command in cli("convert", found, tmp_path, "--to", "vllm", "--model", found.base, *flags.split()).err


def test_no_message_of_the_library_spells_one_of_our_flags():
    flags = "|".join(
        [*(keyword.replace("_", "-") for keyword in declarations(ConvertOptions)), "force", "to", "for", "tolerance"]
    )
    for path in (ROOT / "lora_bridge").rglob("*.py"):
        text = re.sub(r'(?s)>>> .*?"""', "", path.read_text())
        text = re.sub(r"(llama-server|mlx_lm.generate)\W+model", "", text)  # their flag, not ours
        if path.parent.name != "cli" and path.name != "messages.py":
            assert not re.findall(rf"--(?:{flags})(?![\w-])", text), path


def test_a_note_names_the_keyword_but_describe_is_what_the_command_prints():
    adapter = lora_bridge.open_adapter(LLAMA, model=LLAMA.base, exclude="visual")
    assert adapter.notes == ['exclude=["visual"] matches nothing']
    assert adapter.describe()["notes"] == ["--exclude visual matches nothing"]


@pytest.mark.parametrize("name", ["qwen3_moe-all", "qwen3_5_moe_vl-all", "gpt_oss-down", "qwen3_moe-patterns"])
def test_a_peft_model_goes_wherever_an_adapter_does(name, tmp_path):
    found = case(name)
    model, weights = peft_loader.load(found.base, found.folder), published_tensors(found)
    assert lora_bridge.check(model, consumer="peft").verdict == "applied"
    saved = lora_bridge.open_adapter(found, **found.hints)
    assert lora_bridge.diff(model, saved, tolerance=0).same
    lora_bridge.convert(model, tmp_path / "out", to="peft")
    assert_same_update(peft_loader.updates(found.base, tmp_path / "out"), found.update)
    assert_identical(
        *(lora_bridge.peft_to_megatron(*given, **found.hints)[0] for given in ([model], [found.tensors, found.config]))
    )
    base = save_checkpoint(tmp_path / "base", weights, found.base)
    merged = [lora_bridge.merge(one, tmp_path / to, model=base).path for one, to in ((model, "a"), (saved, "b"))]
    assert files(merged[0]) == files(merged[1])
    assert_identical(dict(refit.WeightStream(weights, model, keep_stacked=True)), load_checkpoint(merged[1]))
    assert refit.WeightStream(model=base, adapter=model).metadata == refit.WeightStream(base).metadata


def test_of_a_peft_model_the_active_adapter_is_meant():
    model = peft_loader.load(LLAMA.base, LLAMA.folder)
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["o_proj"]))
    assert_identical(lora_bridge.convert(model, to="peft").tensors, LLAMA.tensors)
    model.set_adapter("other")
    assert lora_bridge.convert(model, to="peft").tensors.keys() == without(LLAMA.tensors, "^(?!.*o_proj)").keys()
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(LoraBridgeError, match="2 active adapters"):
        lora_bridge.convert(model, to="peft")


def test_a_peft_model_is_folded_into_a_live_one():
    model = peft_loader.load(QWEN.base, QWEN.folder)

    def run():
        chunks = megatron_model.build(tiny_models.build(QWEN.base))
        lora_bridge.load_into_megatron(chunks, model, model=QWEN.base, fold=True)
        return megatron_model.logits(chunks, torch.tensor(tiny_models.TOKENS)).detach()

    torch.testing.assert_close(ranks.launch(run, 1)[0], tiny_models.logits(model), atol=1e-4, rtol=0)


def test_a_markers_row_order_outranks_the_default_of_megatron_to_peft():
    found = case("qwen3_next-all")
    served = lora_bridge.convert(found, to="vllm", model=found.base)
    tensors, config = lora_bridge.megatron_to_peft(served.tensors, served.config, model=found.base)
    assert lora_bridge.diff(found, lora_bridge.open_adapter(tensors, config, model=found.base), model=found.base).same


@pytest.mark.parametrize(("field", "value"), [("row_order", "Megatron"), ("format", "of-a-later-release")])
def test_a_marker_with_an_unknown_value_is_refused(field, value):
    found = case("gpt_oss-all")
    served = lora_bridge.convert(found, to="sglang", model=found.base)
    config = served.config | {"lora_bridge": served.config["lora_bridge"] | {field: value}}
    with pytest.raises(lora_bridge.LoraBridgeError, match=f"marker gives the .*{value}"):
        lora_bridge.open_adapter(served.tensors, config, model=found.base)


@pytest.mark.parametrize(("name", "consumer"), [("llama-all", "art"), ("llama4-all", "sglang")])
def test_a_sound_adapter_for_a_model_that_the_consumer_lacks_is_refused_and_not_invalid(name, consumer):
    report = lora_bridge.check(case(name), consumer=consumer, model=case(name).base)
    assert (report.ok, report.verdict, report.command) == (False, "refused", None)


def test_an_option_that_means_nothing_for_the_source_gets_a_note(tmp_path, caplog):
    found = case("llama-all")
    shards, checkpoint = (
        lora_bridge.convert(found, tmp_path / to, to=to, model=found.base).path
        for to in ("megatron", "megatron-bridge")
    )
    for source, options in [
        (shards, {"row_order": "hf"}),
        (checkpoint, {"config": {"r": 3}}),
        (found, {"source_tp": 2}),
    ]:
        (note,) = lora_bridge.open_adapter(source, model=found.base, **options).notes
        assert f"`{next(iter(options))}`" in note
    lora_bridge.open_adapter(lora_bridge.open_adapter(found, model=found.base), {"lora_alpha": 999})
    assert "`config` has no effect on an open adapter" in caplog.text


def test_an_open_adapter_takes_its_own_model_and_no_other():
    found = case("llama-all")
    opened = lora_bridge.open_adapter(found, model=found.base)
    assert lora_bridge.convert(opened, to="peft", model=found.base).kept == "bit-exact"
    with pytest.raises(lora_bridge.LoraBridgeError, match="already open"):
        lora_bridge.convert(opened, to="peft", model=case("qwen3_moe-all").base)


@pytest.mark.parametrize("options", [{"lossy": "false", "rank": 1}, {"exclude": 5}, {"exclude": [5]}], ids=str)
def test_a_value_of_the_wrong_type_is_refused(options):
    with pytest.raises(lora_bridge.LoraBridgeError, match="must be"):
        lora_bridge.convert(case("llama-all"), to="peft", model=case("llama-all").base, **options)


def test_patterns_from_a_generator_serve_every_adapter():
    found = case("llama-all")
    assert lora_bridge.diff(found, found, model=found.base, exclude=(name for name in ["q_proj"])).same


def test_a_function_that_lacks_an_option_points_to_open_adapter():
    found = case("gpt_oss-down-peft0.17.1-tf4.57.6")
    weights = tiny_models.build(found.base).state_dict()
    with pytest.raises(lora_bridge.LoraBridgeError, match=r"open_adapter\(\.\.\., orientation"):
        refit.WeightStream(weights, found, model=found.base)
    opened = lora_bridge.open_adapter(found, **found.hints)
    assert refit.WeightStream(weights, opened, model=found.base, only_changed=True).metadata


def test_a_refit_needs_a_process_group():
    with pytest.raises(lora_bridge.LoraBridgeError, match="init_process_group"):
        refit.send(list)
