"""Measures lora_bridge beside its rivals, and prints one Markdown table. It needs 45 GB of disk."""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import compare, python
from benchmarks.table import HEADER, faster, no_slower, row
from tests.judges import minio

# title: source, format, the plain loop, ART's function and its source
CONVERSIONS = {
    "fused → per expert": ("fused", "megatron", "plain_split", ("art_split", "fused")),
    "per expert → fused": ("per expert", "peft", "plain_fuse", ("art_fuse", "art")),
    "TP2·EP8 shards → vLLM": ("shards", "vllm", "plain_shards", None),
    "Bridge → vLLM": ("bridge", "vllm", "plain_bridge", None),
}
COPY, NEAREST = "`cp` and `sync`", "`--rounding nearest`"
PEFT = "PEFT's `merge_and_unload`"
TRANSFER = "a download and an upload with s3fs"


@contextmanager
def inputs(which):
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        subprocess.run(python("-m", "benchmarks.prepare", which, name), check=True)
        yield Path(name)


def measure(folder, ours, rivals=(), copy=True, repeats=None):
    """`ours` has None where the destination goes."""
    out, other = folder / "out", folder / "other"
    commands = {"ours": (python("-m", "lora_bridge", *(word or out for word in ours)), out)}
    if copy:
        commands[COPY] = (["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync -f "$1"', out, other], other)
    commands |= {name: (command, other) for name, command in dict(rivals).items()}
    return compare(commands, repeats or arguments.repeats)


def rival(folder, name, source):
    return python("-m", "benchmarks.rivals", name, folder / source, folder / "other")


def small():
    with inputs("small") as folder:
        for to in ("vllm", "peft", "megatron"):
            rivals = {"`import torch`": python("-c", "import torch")}
            costs = measure(folder, ["convert", folder / "fused", None, "--to", to], rivals, copy=False, repeats=7)
            yield row(f"a 20 kB adapter → `{to}`", costs, [no_slower("`import torch`", 0.5)])


def yardstick():
    with inputs("yardstick") as folder:
        for title, (source, to, plain, art) in CONVERSIONS.items():
            rivals = {"the plain loop": rival(folder, plain, source)} | ({"ART": rival(folder, *art)} if art else {})
            costs = measure(folder, ["convert", folder / source, None, "--to", to], rivals)
            if art:
                yield row(title, costs, [faster("the plain loop", 4), faster("ART", 7), no_slower(COPY, 1.5)], 400)
            else:
                yield row(title, costs, [faster("the plain loop", 3.5), no_slower(COPY)])
        sources = [folder / name for name in ("fused", "with attention", "bridge")]
        costs = measure(folder, ["combine", *sources, "--into", None, "--to", "vllm"], repeats=1)
        yield row("`combine` of three", costs, [no_slower(COPY, 1.4)], 600)


def merge():
    with inputs("merge") as folder:
        nearest = python("-m", "lora_bridge", "merge", folder / "fused", folder / "other", "--rounding", "nearest")
        rivals = {NEAREST: [*nearest, "--model", folder / "base"], PEFT: rival(folder, "peft_merge", "fused")}
        costs = measure(folder, ["merge", folder / "fused", None, "--model", folder / "base"], rivals)
        yield row(
            "`merge` of a 10 GB base, all experts",
            costs,
            [no_slower(COPY, 1.3), faster(PEFT, 3), no_slower(NEAREST)],
            600,
        )
        costs = measure(folder, ["merge", folder / "attention", None, "--model", folder / "base"])
        yield row("the same, attention alone", costs, [no_slower(COPY, 1.4)], 600)


def edits():
    with inputs("edits") as folder:
        for name, title in (("dora", "DoRA"), ("embedding", "a 250,000 × 4,096 embedding replaced")):
            costs = measure(folder, ["merge", folder / name, None, "--model", folder / "base"])
            yield row(f"`merge` with {title}", costs, [no_slower(COPY)], 1000)


def extract():
    with inputs("dense pair") as folder:
        base, tuned = folder / "base", folder / "tuned"
        flags = ["--model", tuned, "--base-model", base, "--out-path", folder / "other", "--max-rank", "64", "--quiet"]
        rivals = {"mergekit": python("-m", "mergekit.scripts.extract_lora", *flags)}
        costs = measure(folder, ["extract", tuned, None, "--model", base, "--to", "peft"], rivals, False, repeats=1)
        yield row("`extract` of seven 4,096 × 4,096 matrices, at rank 64", costs, [faster("mergekit", 10)])
    with inputs("sparse pair") as folder:
        ours = ["extract", folder / "tuned", None, "--model", folder / "base", "--to", "peft", "--rank", "16"]
        yield row("`extract` of a 10 GB MoE pair, at rank 16", measure(folder, ours, copy=False, repeats=1), [], 1500)


def bucket():
    with inputs("fused") as folder, minio.serving(folder) as settings, patch.dict(os.environ, settings):
        convert = ["-m", "lora_bridge", "convert", "--to", "megatron", "--force"]
        subprocess.run(python(*convert, folder / "fused", folder / "result"), check=True, capture_output=True)
        subprocess.run(python("-m", "benchmarks.transfer", folder), check=True)
        commands = {
            "ours": (python(*convert, "s3://adapters/fused", "s3://adapters/ours"), folder / "out"),
            TRANSFER: (python("-m", "benchmarks.transfer", f"{folder}", folder / "other"), folder / "other"),
        }
        yield row("fused → per expert, in MinIO", compare(commands, arguments.repeats), [no_slower(TRANSFER, 1.5)])


def in_one_process(which):
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        done = subprocess.run(python("-m", "benchmarks.in_process", which, name), check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


SETS = {
    **{function.__name__: function for function in (small, yardstick, merge, edits, extract, bucket)},
    "step": lambda: in_one_process("step"),
    "growth": lambda: in_one_process("growth"),
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--scratch", help="a folder on the disk to measure (default: the system's temporary one)")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--only", nargs="+", default=list(SETS), choices=list(SETS))
arguments = parser.parse_args()
print(HEADER)
for line in (line for name in arguments.only for line in SETS[name]()):
    print(line, flush=True)
