"""vLLM's own time to load each form of an adapter, on a CPU: python -m benchmarks.vllm_loading

Its base is two layers of the yardstick's experts. The time is the engine's, during which it serves no request.
"""

import asyncio
import json
import logging
import tempfile
from pathlib import Path

import torch

from tests.judges import tiny_models, vllm_uploads
from tests.judges.vllm_engine import Engine

# isort: split
from vllm.lora.request import LoRARequest

import lora_bridge
from benchmarks import synthetic
from benchmarks.in_process import as_gathered, compare
from benchmarks.table import no_slower, row
from lora_bridge.architectures.derived import spec_of

SIZES = {"hidden_size": 2048, "moe_intermediate_size": 512, "num_experts": 256, "num_hidden_layers": 2}


def rows(family, form, folder):
    base, config = folder / "base", tiny_models.build(family).config
    config.architectures = [type(tiny_models.build(family)).__name__]
    config.get_text_config().update(SIZES | {"num_local_experts": 256})
    config.save_pretrained(base)
    synthetic.fused_adapter(folder / "own", spec_of(json.loads((base / "config.json").read_text())), base)
    lora_bridge.convert(as_gathered(lora_bridge.open_adapter(folder / "own"), True), folder / "shared", to="vllm")
    lora_bridge.convert(folder / "own", folder / "folder", to="vllm")
    with Engine(base, enable_lora=True, dtype="bfloat16", load_format="dummy") as engine:
        inner = engine._llm.llm_engine
        own, shared = (asyncio.run(vllm_uploads.upload(engine, folder / name)) for name in ("own", "shared"))
        loads = {"an upload": own.lora_path, "shared": shared.lora_path, form: str(folder / "folder")}
        costs = compare(
            {
                name: lambda p=path: inner.add_lora(LoRARequest("name", next(engine._ids), p))
                for name, path in loads.items()
            }
            | {"whole": lambda: asyncio.run(vllm_uploads.upload(engine, folder / "own"))},
            repeats=5,
        )
    for title, name in (
        ("an upload", "an upload"),
        ("one with shared experts", "shared"),
        ("an upload, with our conversion, its copying and reading back", "whole"),
    ):
        yield row(f"{family}: {title}", costs | {"ours": costs[name]}, [no_slower(form)])


if __name__ == "__main__":
    logging.disable()
    torch.set_num_threads(2)
    for family, form in (("qwen3_moe", "a folder with a pair for each expert"), ("qwen3_vl_moe", "a fused folder")):
        with tempfile.TemporaryDirectory() as scratch:
            print(*rows(family, form, Path(scratch)), sep="\n", flush=True)
