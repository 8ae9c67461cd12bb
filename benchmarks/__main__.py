"""Measures lora_bridge beside a plain loop, ART's functions and `cp`, and prints Markdown. It needs 45 GB of disk."""

import argparse
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measure import compare, python

# title: source, format, the plain loop, ART's function and its source
CONVERSIONS = {
    "fused → per expert": ("fused", "megatron", "plain_split", ("art_split", "fused")),
    "per expert → fused": ("per expert", "peft", "plain_fuse", ("art_fuse", "art")),
    "TP2·EP8 shards → vLLM": ("shards", "vllm", "plain_shards", ("art_fuse", "shards")),
    "Bridge → vLLM": ("bridge", "vllm", "plain_bridge", None),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--scratch", help="a folder on the disk to measure (default: the system's temporary one)")
parser.add_argument("--repeats", type=int, default=3)
parser.add_argument("--only", nargs="+", default=["yardstick", "large", "merge"], help="yardstick, large or merge")
arguments = parser.parse_args()
rows, targets = [], []


@contextmanager
def inputs(which):
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        subprocess.run(python("-m", "benchmarks.prepare", which, name), check=True)
        yield Path(name)


def target(what, value, unit, at_least=None, below=None):
    met = value >= at_least if at_least else value < below
    goal = f"≥ {at_least}" if at_least else f"< {below}"
    targets.append(
        f"| {what} | {goal}{unit} | {value:,.{0 if value > 99 else 2}f}{unit} | {'met' if met else 'MISSED'} |"
    )


def measure(title, folder, ours, rivals, copy=True):
    """`ours` has None where the destination goes. Returns the costs, and the output's size in GB."""
    out, other = folder / "out", folder / "other"
    commands = {"ours": (python("-m", "benchmarks.timed", *(word or out for word in ours)), out)}
    if copy:
        commands["cp"] = (["cp", "-r", "--reflink=never", out, other], other)
        commands["synced"] = (["sh", "-c", 'cp -r --reflink=never "$0" "$1" && sync -f "$1"', out, other], other)
    for name, (rival, source, *more) in rivals.items():
        commands[name] = (python("-m", "benchmarks.rivals", rival, folder / source, other, *more), other)
    costs = compare(commands, arguments.repeats, folder)
    gigabytes = sum(path.stat().st_size for path in out.rglob("*")) / 1e9
    cells = [title, f"{gigabytes:.2f} GB", costs["ours"], f"{costs['ours'].working:.1f} s"]
    cells += [costs.get(name, "") for name in ("plain", "ART")]
    cells += [f"{costs[name].seconds:.1f} s" if copy else "" for name in ("cp", "synced")]
    rows.append("| " + " | ".join(map(str, cells)) + " |")
    return costs, gigabytes


def yardstick():
    """Returns the first conversion's cost and size, for the large one to be held against."""
    results = []
    with inputs("yardstick") as folder:
        for title, (source, to, plain, art) in CONVERSIONS.items():
            rivals = {"plain": (plain, source)} | ({"ART": art} if art else {})
            costs, gigabytes = measure(title, folder, ["convert", folder / source, None, "--to", to], rivals)
            ours = costs["ours"]
            results.append((ours, gigabytes))
            for name, factor in (("plain", 3), ("ART", 5))[: len(rivals)]:
                target(f"{title}: speed over {name}", costs[name].seconds / ours.seconds, "×", at_least=factor)
            target(f"{title}: peak memory", ours.megabytes, " MB", below=800)
            target(
                f"{title}: time after start-up over `cp` and `sync`",
                ours.working / costs["synced"].seconds,
                "×",
                below=2,
            )
            target(f"{title}: time after start-up over `cp` alone", ours.working / costs["cp"].seconds, "×", below=2)
        quick = {"`--help`": ["--help"]}
        for source in ("fused", "per expert"):
            quick[f"`inspect`, {source}"] = ["inspect", folder / source]
            quick[f"`check --shapes-only`, {source}"] = ["check", folder / source, "--shapes-only"]
        commands = {name: (python("-m", "lora_bridge", *words), folder / "none") for name, words in quick.items()}
        for name, cost in compare(commands, 5, folder).items():
            target(name, cost.seconds, " s", below=1)
    return results[0]


small = yardstick() if "yardstick" in arguments.only else None
if "large" in arguments.only:
    with inputs("large") as folder:
        command = ["convert", folder / "fused", None, "--to", "megatron"]
        costs, gigabytes = measure("397B: fused → per expert", folder, command, {})
    if small:
        per_gigabyte = costs["ours"].working / gigabytes / (small[0].working / small[1])
        target("397B: time for each GB over the yardstick's", per_gigabyte, "×", below=1.5)
        target(
            "397B: peak memory over the yardstick's (a block is 4× as large)",
            costs["ours"].megabytes / small[0].megabytes,
            "×",
            below=4,
        )
if "merge" in arguments.only:
    with inputs("merge") as folder:
        command = ["merge", folder / "fused", None, "--model", folder / "base"]
        costs, _ = measure("`merge`", folder, command, {"plain": ("plain_merge", "fused", folder / "base")})
    target("`merge` of a 10 GB base: peak memory", costs["ours"].megabytes, " MB", below=1500)

print(
    "| Job | Output | lora-bridge | after start-up | plain loop | ART | `cp` | `cp` and `sync` |",
    "|---" * 8 + "|",
    *rows,
    sep="\n",
)
print("\n| Measure | Target | Measured | |", "|---" * 4 + "|", *targets, sep="\n")
