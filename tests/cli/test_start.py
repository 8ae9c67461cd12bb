import subprocess
import sys

import pytest

import lora_bridge
from tests.support import case

SCRIPT = """
import sys
from lora_bridge import cli

for source, out, *flags in (line.split() for line in sys.argv[1:]):
    assert cli.run(["convert", source, out, "--to", *flags]) == 0
print("imported:", *sorted({"torch", "transformers", "httpx"} & set(sys.modules)))
"""


@pytest.mark.stress
def test_moving_values_imports_no_torch(tmp_path):
    lines = []
    for name in ("qwen3_moe-all", "qwen3_5_moe_vl-all", "gpt_oss-all", "llama-all"):
        source = case(name).copy(tmp_path / name)
        lines += [f"{source} {source}-{to} {to}" for to in ("vllm", "peft")]
        lines += [f"{source} {source}-shards megatron --tp 2", f"{source}-shards {source}-back vllm --rank 16"]
    lora_bridge.convert(
        tmp_path / "qwen3_moe-all", tmp_path / "bridge", to="megatron-bridge", bridge_version="0.8", tp=2, ep=2
    )
    lines.append(f"{tmp_path}/bridge {tmp_path}/of-bridge vllm")
    done = subprocess.run([sys.executable, "-c", SCRIPT, *lines], capture_output=True, text=True)
    assert done.stdout.endswith("imported:\n"), done.stdout[-100:] + done.stderr
