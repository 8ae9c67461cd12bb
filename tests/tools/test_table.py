"""A tool is one file and one row, and a model needs no consumer to know it."""

import json
import shlex
import subprocess
import sys
from typing import get_args

import pytest
from safetensors.torch import save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.architectures import layers
from lora_bridge.architectures.families import FAMILIES
from lora_bridge.architectures.site import Role
from lora_bridge.tools.table import TOOLS, ConsumerName, FormatName, consumers, formats
from tests import mock_hub
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import peft_loader
from tests.mock_servers import Imitation
from tests.support import ROOT, assert_same_update, case, copy_tree, read_json, without
from tests.tools import toy_format, toy_server, toy_trainer

QWEN = case("qwen3_moe-all")


def test_the_literal_types_are_the_tables_names():
    assert (list(get_args(FormatName)), list(get_args(ConsumerName))) == (list(formats()), consumers())


def test_one_row_makes_every_command_know_a_format(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    source, out = QWEN.copy(tmp_path / "source"), tmp_path / "source-toy"
    assert cli("check", source, "--for", "toy").status == 2
    monkeypatch.setitem(TOOLS, "toy", toy_format.TOOL)
    assert all(", toy." in cli(command, "--help").out for command in ("convert", "check"))
    assert "--exclude mlp.experts.down_proj" in cli("convert", source, out, "--to", "toy").err
    *_, verdict, _, mending = cli("check", source, "--for", "toy").out.splitlines()
    assert verdict == "verdict for toy: refused"
    assert cli(*shlex.split(mending)[1:]).status == 0
    assert cli("check", out, "--for", "toy").out.endswith("verdict for toy: applied\n")
    assert cli("inspect", out).out.startswith("toy adapter for qwen3_moe")
    lora_bridge.convert(out, tmp_path / "back", to="peft")
    assert_same_update(peft_loader.updates(QWEN.base, tmp_path / "back"), without(QWEN.update, "experts"))


class ToyImitation(Imitation):
    owner = "toy"

    def route_load(self, body):
        self.hold(body["name"], body["folder"])
        return 200, {}

    def route_unload(self, body):
        self.folders.pop(body["name"], None)
        return 200, {}

    def route_score(self, body):
        name = body["name"]
        return 200, [{"prompt": self.score(ids, name), "next": self.next_token(ids, name)} for ids in body["prompts"]]


def test_one_row_makes_push_and_verify_know_a_server(cli, tmp_path, monkeypatch):
    base = save_checkpoint(tmp_path / "base", published_tensors(QWEN), QWEN.base)
    with ToyImitation(base) as server:
        arguments = [QWEN, server.url, "--model", base, "--exclude", "experts", "--through", tmp_path / "shared"]
        assert "neither vLLM nor SGLang" in cli("push", *arguments).err
        monkeypatch.setitem(TOOLS, "toy", toy_server.TOOL)
        assert cli("push", *arguments).status == 0
        assert cli("verify", *arguments).status == 0
        assert cli("verify", *arguments, "--exclude", "q_proj").status == 1


def test_one_row_makes_a_trainers_run_open_on_disk_and_on_the_hub(tmp_path, monkeypatch):
    run = tmp_path / "run"
    for step, factor in ((9, 2), (10, 1)):
        (run / f"step_{step}").mkdir(parents=True)
        save_file({key: factor * value for key, value in QWEN.tensors.items()}, run / f"step_{step}/lora.safetensors")
    settings = {"dim": QWEN.config["r"], "alpha": QWEN.config["lora_alpha"], "base": "tiny/base"}
    (run / "toy.json").write_text(json.dumps(settings))
    assert not lora_bridge.check(run, model=QWEN.base).ok
    monkeypatch.setitem(TOOLS, "toy", toy_trainer.TOOL)
    with mock_hub.serving(tmp_path / "cache") as hub:
        for source in (run, hub.upload("someone/run", run)):
            assert lora_bridge.diff(source, QWEN, model=QWEN.base).same


def test_one_declaration_takes_a_reading_option_to_every_command_and_to_the_reader(tmp_path):
    """In a copy of the package, since the keywords and the flags are made on import."""
    package = copy_tree(ROOT / "lora_bridge", tmp_path / "lora_bridge")
    for file, line, added in (
        ("conversion/options.py", "    source_alpha: Ann", '    greeting: Annotated[str | None, Option("Say it.")]\n'),
        ("pairs/read.py", "    read_pairs(reading", '    reading.note(reading.options.get("greeting", ""))\n'),
    ):
        (package / file).write_text((package / file).read_text().replace(line, added + line, 1))
    for words in (["inspect"], ["convert", tmp_path / "out", "--to", "peft"]):
        command = [sys.executable, "-m", "lora_bridge", words[0], QWEN, *words[1:], "--model", QWEN.base]
        done = subprocess.run([*command, "--greeting", "good day"], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, "note: good day" in done.stderr) == (0, True), done.stderr


@pytest.fixture
def novel(monkeypatch):
    """Qwen3-MoE's config under a type that no consumer knows, with attention matrices that no rule knows."""

    def family(config):
        attention = [
            layers.linear(Role.OTHER, site.name(leaf), site.inputs, rows.rows, part=leaf)
            for site in layers.attention(config)
            for leaf, rows in site.modules.items()
        ]
        return layers.model(config, lambda _: attention + layers.moe(config, config.integer("moe_intermediate_size")))

    monkeypatch.setitem(FAMILIES, "novel", family)
    return read_json(QWEN.base / "config.json") | {"model_type": "novel"}


def test_a_model_that_no_consumer_knows_is_checked_converted_and_merged(novel, tmp_path):
    assert lora_bridge.check(QWEN, model=novel).round_trip_error == 0
    lora_bridge.convert(QWEN, tmp_path / "out", to="peft", model=novel)
    assert_same_update(peft_loader.updates(QWEN.base, tmp_path / "out"), QWEN.update)
    before = published_tensors(QWEN)
    base = save_checkpoint(tmp_path / "base", before, QWEN.base, model_type="novel")
    after = load_checkpoint(lora_bridge.merge(QWEN, tmp_path / "merged", model=base).path)
    assert_same_update({name: after[name] - before[name] for name in QWEN.update}, QWEN.update)


@pytest.mark.parametrize("consumer", ["peft", "vllm", "sglang"])
def test_nothing_is_called_applied_on_such_a_model(consumer, novel, tmp_path):
    lora_bridge.convert(QWEN, tmp_path, to=consumer, model=QWEN.base)
    report = lora_bridge.check(tmp_path, consumer=consumer, model=novel)
    assert (report.ok, report.verdict, report.command) == (False, "unproved", None)


@pytest.mark.parametrize(
    ("to", "message"),
    [
        ("vllm", r"cannot apply layers\.0\.self_attn\.q_proj: it has not been given an adapter on that module"),
        ("art", "no handler for novel"),
        ("megatron-bridge", "modules hold novel is not established"),
        ("megatron", r"how Megatron holds layers\.0\.self_attn\.q_proj is not known"),
    ],
)
def test_what_needs_a_fact_that_we_lack_is_refused_by_name(to, message, novel, tmp_path):
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.convert(QWEN, tmp_path, to=to, model=novel, tp=2 if to == "megatron" else None)
