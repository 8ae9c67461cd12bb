"""Past a limit comes a refusal, from a process whose memory and processor time are capped."""

import cProfile
import json
import pickle
import shutil
import subprocess
import sys

import pytest
import torch

import lora_bridge
from lora_bridge.common import limits
from tests.support import CONFIG, FIXTURES, ROOT, WEIGHTS, case, copy_tree, edit_json

QWEN = case("qwen3_moe-all")
CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from lora_bridge.cli import main
main()
"""


def write_header(folder, text, length=None):
    (folder / WEIGHTS).write_bytes((length or len(text)).to_bytes(8, "little") + text)


def many_tensors(folder):
    entries = (b'"%d":{"dtype":"F16","shape":[0],"data_offsets":[0,0]}' % n for n in range(limits.TENSORS + 1))
    write_header(folder, b"{" + b",".join(entries) + b"}")


def as_checkpoint(name, data):
    def make(folder):
        for file in (WEIGHTS, CONFIG):
            (folder / file).unlink()
        shutil.copytree(FIXTURES / "bridge/shared_tp2_ep2/iter_0000001", folder, dirs_exist_ok=True)
        (folder / name).write_bytes(data())

    return make


def yaml_bomb():
    lines = ["a0: &a0 [x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30))]
    return "\n".join([*lines, "peft: {alpha: *a29}"]).encode()


def sparse(name, size):
    def make(folder):
        with (folder / name).open("wb") as file:
            file.truncate(size)

    return make


def config(**fields):
    return lambda folder: edit_json(folder / CONFIG, **fields)


def model(**fields):
    return lambda folder: edit_json(folder / "base" / "config.json", **fields)


# name: (what to do to an adapter's folder, part of the message)
BEYOND = {
    "header size": (lambda folder: write_header(folder, b"{}", 2**60), "above the limit"),
    "tensor count": (many_tensors, "limit of 1,000,000 tensors"),
    "containers": (lambda folder: write_header(folder, b'{"a":[' + b"[]," * 30_000_000 + b"0]}"), "is malformed"),
    "header nesting": (lambda folder: write_header(folder, b'{"a":' + b"[" * 10**6), "nests deeper"),
    "config nesting": (config(other=json.loads("[" * 70 + "]" * 70)), "nests deeper"),
    "config size": (sparse(CONFIG, 2**40), "larger than the limit"),
    "rank": (config(r=10**9), "from 1 to 16384"),
    "pattern time": (config(rank_pattern={r"(?:.|.|.*?)*(?:.*)*\1(?<!j)(?=#)": 2}), "takes longer than the limit"),
    "pattern length": (config(alpha_pattern={"a|" * 10**5: 2}), "longer than the limit"),
    "pattern repeats": (config(alpha_pattern={"((a{999}){999}){999}": 2}), "repeats more than the limit"),
    "layers": (model(num_hidden_layers=10**9), "from 1 to 1024"),
    "experts in all": (model(num_hidden_layers=1000, num_local_experts=16000, num_experts=16000), "limit of 250,000"),
    "shard count": (lambda f: (f / WEIGHTS).rename(f / "adapter_model-01-of-999999999.safetensors"), "out of range"),
    "YAML aliases": (as_checkpoint("run_config.yaml", yaml_bomb), "has no alpha"),
    "YAML nesting": (as_checkpoint("run_config.yaml", lambda: b"a: " + b"[" * 10**5), "nests deeper"),
    "pickle memo": (as_checkpoint(".metadata", lambda: b"\x80\x04Nr\xff\xff\xff\x7f."), "opcode"),
    "pickle length": (as_checkpoint(".metadata", lambda: b"\x80\x04\x8e" + b"\xff" * 7 + b"\x0f."), "opcode"),
    "pickle objects": (as_checkpoint(".metadata", lambda: b"\x80\x04" + pickle.EMPTY_SET * 10**7 + b"."), "limit"),
}


@pytest.mark.parametrize("name", BEYOND)
@pytest.mark.stress
def test_a_quick_refusal(name, tmp_path):
    folder, (bend, message) = copy_tree(QWEN, tmp_path / "source"), BEYOND[name]
    bend(folder)
    words = ["convert", folder, tmp_path / "out", "--to", "art", "--model", folder / "base"]
    done = subprocess.run([sys.executable, "-c", CAPPED, *words], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr[-1000:]
    assert message in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.stress
def test_a_trillion_parameter_model_is_within_the_limits(tmp_path):
    """Kimi K2's 61 layers of 384 experts, each with three pairs. Thin matrices keep the file small."""
    folder = copy_tree(QWEN, tmp_path / "source")
    sizes = {"hidden_size": 1, "moe_intermediate_size": 1}
    model(num_hidden_layers=61, num_local_experts=384, num_experts=384, **sizes)(folder)
    keys = [
        f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{part}_proj.lora_{factor}.weight"
        for layer in range(61)
        for expert in range(384)
        for part in ("gate", "up", "down")
        for factor in "AB"
    ]
    header = {key: {"dtype": "F16", "shape": [1, 1], "data_offsets": [2 * n, 2 * n + 2]} for n, key in enumerate(keys)}
    text = json.dumps(header).encode()
    write_header(folder, text + bytes(2 * len(keys)), len(text))
    config(r=1)(folder)
    assert lora_bridge.check(folder, shapes_only=True, model=folder / "base").findings == ()


def thin_adapter(layers, experts):
    sizes = {"num_hidden_layers": layers, "num_experts": experts, "hidden_size": 16, "moe_intermediate_size": 4}
    config = {"model_type": "qwen3_moe", "vocab_size": 64, "num_attention_heads": 2, **sizes}
    shapes = {
        "base_layer.lora_A": (experts, 16),
        "base_layer.lora_B": (8, experts),
        "lora_A": (experts, 4),
        "lora_B": (16, experts),
    }
    tensors = {
        f"base_model.model.model.layers.{layer}.mlp.experts.{key}.weight": torch.randn(shape)
        for layer in range(layers)
        for key, shape in shapes.items()
    }
    return lora_bridge.open_adapter(tensors, {"r": 1, "lora_alpha": 2}, model=config), config


@pytest.mark.stress
def test_the_largest_manifest_that_we_write_can_be_read(tmp_path):
    adapter, config = thin_adapter(layers=96, experts=1024)
    lora_bridge.convert(adapter, tmp_path, to="megatron")
    assert (tmp_path / "adapter_manifest-01-of-01.json").stat().st_size > limits.HEADER_BYTES
    assert lora_bridge.check(tmp_path, model=config, shapes_only=True).findings == ()


@pytest.mark.parametrize(
    ("limit", "value", "to"),
    [("TENSORS_IN_ALL", 63, "megatron"), ("RANK", 8, "megatron-bridge"), ("CONFIG_BYTES", 99, "peft")],
)
def test_what_we_could_not_read_is_not_written(limit, value, to, tmp_path, monkeypatch):
    adapter = lora_bridge.open_adapter(QWEN, model=QWEN.base)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(lora_bridge.LoraBridgeError, match=f"limit of {value}"):
        lora_bridge.convert(adapter, tmp_path / "out", to=to)


@pytest.mark.stress
def test_check_makes_ten_times_the_calls_for_ten_times_the_layers():
    def calls(layers):
        adapter = thin_adapter(layers, experts=4)[0]
        with cProfile.Profile() as profile:
            assert lora_bridge.check(adapter).ok
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # what is imported or compiled only once
    assert calls(60) < 11 * calls(6)
