"""A format is one file and one row, and a model needs no consumer to know it."""

import shlex
from typing import get_args

import pytest

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.formats.table import FORMATS, ConsumerName, FormatName, consumers
from lora_bridge.models import layers
from lora_bridge.models.families import FAMILIES
from lora_bridge.models.site import Role
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.formats import toy
from tests.judges import peft_loader
from tests.support import assert_same_update, case, read_json, without

QWEN = case("qwen3_moe-all")


def test_the_literal_types_are_the_tables_names():
    assert (list(get_args(FormatName)), list(get_args(ConsumerName))) == (list(FORMATS), consumers())


def test_one_row_makes_every_command_know_a_format(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    source, out = QWEN.copy(tmp_path / "source"), tmp_path / "source-toy"
    assert cli("check", source, "--for", "toy").status == 2
    monkeypatch.setitem(FORMATS, "toy", toy.FORMAT)
    assert all("|toy" in cli(command, "--help").out for command in ("convert", "check"))
    assert "--exclude mlp.experts.down_proj" in cli("convert", source, out, "--to", "toy").err
    *_, verdict, _, mending = cli("check", source, "--for", "toy").out.splitlines()
    assert verdict == "verdict for toy: refused"
    assert cli(*shlex.split(mending)[1:]).status == 0
    assert cli("check", out, "--for", "toy").out.endswith("verdict for toy: applied\n")
    assert cli("inspect", out).out.startswith("toy adapter for qwen3_moe")
    lora_bridge.convert(out, tmp_path / "back", to="peft")
    assert_same_update(peft_loader.updates(QWEN.base, tmp_path / "back"), without(QWEN.update, "experts"))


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
