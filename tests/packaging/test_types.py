"""The annotations as a user's type checker sees them."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.suite("packaging")

WRONG_LINES = """
lora_bridge.convert("a", to="vlm")
lora_bridge.convert("a", to="vllm", dtype="float17")
lora_bridge.convert("a", to="vllm", tensor_parallel=2)
lora_bridge.check("a", consumer="megatron")
lora_bridge.convert("a", to="vllm").kept == "exact"
lora_bridge.check("a").verdict == "fine"
"""
RIGHT_LINES = """
lora_bridge.convert("a", "b", to="megatron", dtype=torch.bfloat16, tp=2, exclude=["visual"]).kept == "lossy"
lora_bridge.check(lora_bridge.open_adapter("a", model={"model_type": "llama"}), consumer="vllm").verdict == "applied"
"""


def test_mypy_catches_a_misspelled_choice(tmp_path):
    (tmp_path / "use.py").write_text(f"import lora_bridge, torch{WRONG_LINES}{RIGHT_LINES}")
    done = subprocess.run([sys.executable, "-m", "mypy", tmp_path / "use.py"], cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"([\w/]+)\.py:(\d+): error", done.stdout) == [
        (re.search(r"([\w/]*use)\.py", done.stdout)[1], str(line)) for line in range(2, 8)
    ], done.stdout
