"""vLLM's engine for a test in another environment. Given `vllm serve` lines for one base, it prints JSON.

That is the log-probabilities on the first of `tiny_models.TOKENS`: with no adapter, and then with each line's.
"""

import json
import sys
from pathlib import Path

import pytest

from tests.judges import tiny_models
from tests.judges.vllm_engine import Engine, lora_flags, parse
from tests.judges.vllm_images import add_processor, engine_of, without_torchvision

if __name__ == "__main__":
    lines = [parse(line) for line in sys.argv[1:]]
    if with_tower := lines[0].enable_tower_connector_lora:
        without_torchvision(pytest.MonkeyPatch())
        add_processor(Path(lines[0].model_tag))
    with engine_of(sys.argv[1]) if with_tower else Engine(lines[0].model_tag, **lora_flags(sys.argv[1])) as engine:
        adapters = [None, *(engine.load(line.lora_modules[0].path) for line in lines)]
        scores = [engine.score(tiny_models.TOKENS[0], adapter).logprobs.tolist() for adapter in adapters]
    print(f"\n{json.dumps(scores)}")
