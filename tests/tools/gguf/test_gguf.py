"""The file as the `gguf` package reads it, and refusals. The tests in `llama_cpp/` have llama.cpp itself run it."""

import re
import subprocess
import sys
from dataclasses import replace

import gguf
import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.tools.gguf import ARCHITECTURES
from tests.support import FIXTURES, case, read_json

RSLORA = case("qwen3_moe-rslora")


def convert(name, folder, **options):
    return lora_bridge.convert(case(name), folder, **{"to": "gguf", "model": case(name).base} | options)


def test_the_file_has_the_update_that_peft_merged(tmp_path):
    for _ in range(2):
        convert("qwen3_moe-rslora", tmp_path, force=True)
    (file,) = tmp_path.iterdir()
    reader = gguf.GGUFReader(file)
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}

    def update(name):
        a, b = (tensors[f"blk.1.{name}.weight.lora_{factor}"] for factor in "ab")
        return reader.fields["adapter.lora.alpha"].contents() / b.shape[-1] * b @ a

    experts = torch.cat([update("ffn_gate_exps"), update("ffn_up_exps")], 1)
    torch.testing.assert_close(experts, RSLORA.update["model.layers.1.mlp.experts.gate_up_proj"])
    torch.testing.assert_close(update("attn_q"), RSLORA.update["model.layers.1.self_attn.q_proj.weight"])
    assert reader.fields["general.architecture"].contents() == "qwen3moe"


def test_it_prints_a_line_for_each_tool(tmp_path):
    source = RSLORA.copy(tmp_path / "source")
    (source / "chat_template.jinja").write_text("trained")
    out = tmp_path / "out"
    server, ollama = lora_bridge.convert(source, out, to="gguf").next_step.split("\n")
    assert server.endswith(f"--lora {out}/adapter_model.gguf --chat-template-file {out}/chat_template.jinja")
    assert ollama.startswith("# ") and "lora-bridge merge" in ollama


@pytest.mark.parametrize("name", ["deepseek_v3-all", "glm4_moe-all"])
def test_what_it_does_not_apply_is_refused_with_exclusions_that_work(name, cli, tmp_path):
    words = ["convert", case(name), tmp_path / "out", "--to", "gguf", "--model", case(name).base]
    refused = cli(*words)
    assert refused.status == 1 and "llama.cpp cannot apply layers.0.self_attn." in refused.err
    assert not (tmp_path / "out").exists()
    assert cli(*words, *(f"--exclude={own}" for own in re.findall(r"--exclude (\S+),", refused.err))).status == 0


def test_a_tied_embedding_is_refused(tmp_path):
    with pytest.raises(LoraBridgeError, match="cannot apply embed_tokens"):
        lora_bridge.convert(FIXTURES / "mlx" / "llama-tied", tmp_path, to="gguf")


@pytest.mark.stress
def test_an_unknown_type_is_refused_by_name(tmp_path):
    config = read_json(case("llama-all").base / "config.json") | {"model_type": "seed_oss"}
    with pytest.raises(LoraBridgeError, match=r"llama\.cpp has no seed_oss model"):
        convert("llama-all", tmp_path, model=config)


def test_an_unproved_type_gets_a_note(tmp_path, monkeypatch):
    assert not convert("llama-all", tmp_path).notes
    monkeypatch.setitem(ARCHITECTURES, "llama", replace(ARCHITECTURES["llama"], is_proved=False))
    assert "unproved on llama" in convert("llama-all", tmp_path, force=True).notes[0]


def test_the_package_is_imported_only_to_write():
    subprocess.run(
        [sys.executable, "-c", "import sys, lora_bridge.cli.app; assert 'gguf' not in sys.modules"], check=True
    )


def test_reading_one_is_refused_as_such(tmp_path):
    convert("qwen3_moe-rslora", tmp_path)
    for path in (tmp_path, tmp_path / "adapter_model.gguf"):
        with pytest.raises(LoraBridgeError, match="GGUF is written, but not read"):
            lora_bridge.open_adapter(path)
