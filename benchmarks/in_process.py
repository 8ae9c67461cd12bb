"""What a running program pays, with its imports done: python -m benchmarks.in_process SET FOLDER prints rows."""

import itertools
import json
import logging
import re
import shutil
import socket
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

import lora_bridge
from benchmarks import synthetic
from benchmarks.measure import Cost
from benchmarks.table import no_slower, row
from lora_bridge import refit
from lora_bridge.algebra.lora import Lora

NARROW = {"hidden_size": 64, "moe_intermediate_size": 32, "vocab_size": 64, "layer_types": None}


def compare(functions, repeats=3):
    """They take turns, after one round that is not counted."""
    times = {name: [] for name in functions}
    for _, (name, function) in itertools.product(range(repeats + 1), functions.items()):
        started = time.perf_counter()
        function()
        times[name].append(time.perf_counter() - started)
    return {name: Cost(statistics.median(own[1:]), 0) for name, own in times.items()}


def as_gathered(adapter, shared):
    """An imitation of what `from_megatron` returns: each factor is one block of memory, for all experts or for one."""

    def gathered(site, piece):
        lora = piece.load(range(1 if shared else site.batch))
        return replace(piece, read=Lora(lora.a.contiguous().clone(), lora.b.contiguous().clone(), lora.scale).of)

    return replace(adapter, pieces={site: [gathered(site, piece)] for site, piece in adapter.each_piece()})


def send_raw(port, data):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f"POST /raw HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode())
        connection.sendall(data)
        connection.makefile("rb").read()


def extra_megabytes(function):
    """How far the peak of resident memory rises during the call."""

    def kilobytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = kilobytes("VmRSS")
    function()
    return max(kilobytes("VmHWM") - before, 1) * 1024 / 1e6


def step(folder):
    base = folder / "base"
    synthetic.fused_adapter(folder / "fused", synthetic.model(base), base)
    config = json.loads((folder / "fused" / "adapter_config.json").read_text())
    fused = {key: value.clone() for key, value in load_file(folder / "fused" / "adapter_model.safetensors").items()}
    pairs, pairs_config = lora_bridge.peft_to_megatron(fused, config)
    sources = {"PEFT's": (fused, config), "Megatron's": ({k: v.contiguous() for k, v in pairs.items()}, pairs_config)}
    for name, (tensors, fields) in sources.items():
        costs = compare(
            {
                "ours": lambda t=tensors, f=fields: lora_bridge.convert(lora_bridge.open_adapter(t, f), to="vllm"),
                "`clone`": lambda t=tensors: {key: value.clone() for key, value in t.items()},
            },
            repeats=5,
        )
        yield row(f"{name} state dict → vLLM's, in memory", costs, [no_slower("`clone`", 2)])
    del sources, pairs, tensors
    opened = lora_bridge.open_adapter(fused, config)
    with subprocess.Popen([sys.executable, "-m", "benchmarks.sink", base], stdout=subprocess.PIPE) as sink:
        try:
            port = int(sink.stdout.readline())
            yield later_push("what `from_megatron` returns", as_gathered(opened, shared=False), port)
            yield later_push("the same with shared experts", as_gathered(opened, shared=True), port)
            yield later_push("PEFT's state dict", opened, port)
        finally:
            sink.kill()


def later_push(title, adapter, port):
    push = partial(lora_bridge.push, adapter, f"http://127.0.0.1:{port}", name="policy")
    loras = (piece.load(range(site.batch)) for site, piece in adapter.each_piece())
    size = sum(lora.a.nbytes + lora.b.nbytes for lora in loras)
    data = memoryview(torch.ones(size, dtype=torch.uint8).numpy())
    costs = compare({"ours": push, "sending it raw": partial(send_raw, port, data)}, repeats=7)
    costs["ours"] = costs["ours"]._replace(megabytes=extra_megabytes(push))
    return row(f"a later `push` of {title}, {size / 1e6:,.0f} MB", costs, [no_slower("sending it raw", 1.5)])


def operations(folder, layers, experts, shards, rank, adapters):
    base, tuned, out = folder / "base", folder / "tuned", folder / "out"
    folder.mkdir()
    for model, step in ((tuned, 0.05), (base, 0)):
        spec = synthetic.model(model, num_hidden_layers=layers, num_experts=experts, **NARROW)
        synthetic.base_weights(model, step)
    synthetic.fused_adapter(folder / "fused", spec, base, rank=rank)
    source = lora_bridge.convert(folder / "fused", folder / "shards", to="megatron", ep=shards).path

    def writing(function, *sources, **options):
        return lambda: (function(*sources, out, **options), shutil.rmtree(out))

    return {
        "inspect": lambda: lora_bridge.open_adapter(source).describe(),
        "check": lambda: lora_bridge.check(source),
        "convert": writing(lora_bridge.convert, source, to="vllm"),
        "convert to shards": writing(lora_bridge.convert, folder / "fused", to="megatron", ep=shards),
        "diff": lambda: lora_bridge.diff(source, folder / "fused"),
        "combine": writing(lora_bridge.combine, [source, folder / "fused"] * (adapters // 2), to="peft"),
        "merge": writing(lora_bridge.merge, source),
        "extract": writing(lora_bridge.extract, tuned, model=base, to="peft", rank=rank),
        "stream": lambda: sum(1 for _ in refit.WeightStream(base, source)),
    }


def growth(folder):
    sizes = {"layers": 4, "experts": 20, "shards": 2, "rank": 2, "adapters": 2}
    usual = operations(folder / "usual", **sizes)
    for axis, size in sizes.items():
        larger = operations(folder / axis, **sizes | {axis: 10 * size})
        costs = {name: compare({"ours": larger[name], "the usual size": usual[name]}) for name in usual}
        worst = max(costs, key=lambda name: costs[name]["ours"].seconds / costs[name]["the usual size"].seconds)
        title = f"10× the {axis}: `{worst}`, the worst of {len(costs)} operations"
        yield row(title, costs[worst], [no_slower("the usual size", 12)])


if __name__ == "__main__":
    logging.disable()
    print(json.dumps(list({"step": step, "growth": growth}[sys.argv[1]](Path(sys.argv[2])))))
