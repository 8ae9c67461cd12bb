"""What a running program pays, with its imports done: python -m benchmarks.in_process SET FOLDER prints rows."""

import itertools
import json
import logging
import shutil
import statistics
import sys
import time
from pathlib import Path

from safetensors.torch import load_file

import lora_bridge
from benchmarks import synthetic
from benchmarks.measure import Cost
from benchmarks.table import no_slower, row
from lora_bridge import refit
from tests.mock_servers import MockVllm

NARROW = {"hidden_size": 64, "moe_intermediate_size": 32, "vocab_size": 64, "layer_types": None}


def compare(functions, repeats=3):
    """They take turns, after one round that is not counted."""
    times = {name: [] for name in functions}
    for _, (name, function) in itertools.product(range(repeats + 1), functions.items()):
        started = time.perf_counter()
        function()
        times[name].append(time.perf_counter() - started)
    return {name: Cost(statistics.median(own[1:]), 0) for name, own in times.items()}


class IdleServer(MockVllm):
    """It takes any adapter at once, so that only our side is timed."""

    def hold(self, name, folder):
        self.folders[name] = str(folder)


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
            }
        )
        yield row(f"{name} state dict → vLLM's, in memory", costs, [no_slower("`clone`")])
    with IdleServer(base) as server:

        def push():
            next(iter(fused.values())).add_(1)  # or the server would have this version already
            lora_bridge.push(
                lora_bridge.open_adapter(fused, config), server.url, through=folder / "shared", same_base=True
            )

        costs = compare({"ours": push, "`clone`": lambda: {key: value.clone() for key, value in fused.items()}})
    yield row("`push` of PEFT's state dict, our side", costs, [no_slower("`clone`")])


def operations(folder, layers, experts, shards):
    base, out = folder / "base", folder / "out"
    folder.mkdir()
    spec = synthetic.model(base, num_hidden_layers=layers, num_experts=experts, **NARROW)
    synthetic.fused_adapter(folder / "fused", spec, base)
    synthetic.base_weights(base, spec)
    source = lora_bridge.convert(folder / "fused", folder / "shards", to="megatron", ep=shards).path

    def writing(function, *sources, **options):
        return lambda: (function(*sources, out, **options), shutil.rmtree(out))

    return {
        "inspect": lambda: lora_bridge.open_adapter(source).describe(),
        "check": lambda: lora_bridge.check(source),
        "convert": writing(lora_bridge.convert, source, to="vllm"),
        "convert to shards": writing(lora_bridge.convert, folder / "fused", to="megatron", ep=shards),
        "diff": lambda: lora_bridge.diff(source, folder / "fused"),
        "combine": writing(lora_bridge.combine, [source, folder / "fused"], to="peft"),
        "merge": writing(lora_bridge.merge, source),
        "stream": lambda: sum(1 for _ in refit.WeightStream(base, source)),
    }


def growth(folder):
    sizes = {"layers": 4, "experts": 20, "shards": 2}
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
