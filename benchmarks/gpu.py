"""The jobs that gain from a GPU, beside the same on the CPU: python -m benchmarks.gpu [DEVICE]"""

import logging
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

import lora_bridge
from benchmarks import synthetic
from benchmarks.in_process import compare
from benchmarks.table import HEADER, no_slower, row
from lora_bridge import refit
from tests.support import CONFIG, WEIGHTS, read_json


def rows(folder, device, **sizes):
    for name, step in (("tuned", 0.05), ("base", 0)):
        spec = synthetic.model(folder / name, **sizes)
        synthetic.base_weights(folder / name, step)
    base, adapter, out = folder / "base", folder / "adapter", folder / "out"
    synthetic.fused_adapter(adapter, spec, base)
    tensors = {where: load_file(adapter / WEIGHTS, where) for where in (device, "cpu")}
    jobs = {
        "`merge`": lambda on: lora_bridge.merge(adapter, out, device=on, force=True),
        "a stream": lambda on: sum(1 for _ in refit.WeightStream(base, adapter, device=on)),
        "`extract`": lambda on: lora_bridge.extract(folder / "tuned", model=base, to="peft", rank=16, device=on),
        "`convert` in memory": lambda on: lora_bridge.convert(
            lora_bridge.open_adapter(tensors[on], read_json(adapter / CONFIG)), to="sglang"
        ),
    }
    for title, job in jobs.items():

        def on_device(job=job):
            job(device)
            torch.get_device_module(device).synchronize()

        costs = compare({"ours": on_device, "the CPU": lambda job=job: job("cpu")}, repeats=1)
        yield row(f"{title} on {device}", costs, [no_slower("the CPU")])


if __name__ == "__main__":
    logging.disable()
    print(HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        for line in rows(Path(scratch), (sys.argv[1:] or ["cuda"])[0], num_hidden_layers=1, vocab_size=1024):
            print(line, flush=True)
