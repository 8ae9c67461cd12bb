"""Write docs/tested.md again: python -m tests.docs.tested_page

The releases come from the pins in `dev`, and the table of model types from the package.
"""

import re
from collections import defaultdict

import lora_bridge
from lora_bridge.architectures.families import FAMILIES
from tests.support import FIXTURES, ROOT

PAGE = ROOT / "docs" / "tested.md"

# title: its package, the tasks of ./dev that run it, what runs, and what does not
TOOLS = {
    "PEFT": (
        "peft", "test zoo older-peft hub",
        "Loading and merging our output, on every type that is proved below. Older releases saved fixtures.",
        "",
    ),
    "Megatron-Bridge": (
        "megatron-bridge", "bridge older-bridge",
        "Its recipes, LoRA modules, forward pass, save and load, at up to TP2·EP2·PP2, within 3e-4 of PEFT's logits. "
        "On 0.8, its training loop too.",
        "Transformer Engine and Mamba's kernels have stand-ins. 0.5.2 is not on PyPI, and has 0.5.1's LoRA code.",
    ),
    "megatron-core": ("megatron-core", "test bridge", "The forward pass on gloo, after a fold.", "NCCL."),
    "verl": ("verl", "older-bridge", "Its config, and its code for building the model.", "Its training loop."),
    "ART": (
        "openpipe-art", "test bridge",
        "Its LoRA modules, loader and publisher. On 0.5.23, a forward pass too: of the whole model, but of each module "
        "alone on gpt-oss and Gemma 4.",
        "Its backend, but for the method that finds the first adapter. Its kernel for experts has a stand-in.",
    ),
    "ms-swift": ("mcore-bridge", "bridge", "Its LoRA modules, in plain megatron-core.", "Its trainers."),
    "TRL": ("trl", "serving hub", "SFT, with our callback and a real vLLM.", "DeepSpeed."),
    "vLLM": (
        "vllm", "serving servers older-vllm verify-vllm",
        "Its engine and its server, with the Triton kernels under Triton's interpreter, within 1e-4 of PEFT's "
        "log-probabilities (1e-3 on gpt-oss). Pushes, the plug-in with two workers, and weight transfer. On 0.25.1, "
        "only pushes.",
        "Quantised bases, and NCCL. Decoding and weight streams run only on the hand-written families. C++ operations "
        "that see no LoRA weight have stand-ins. What we say of other releases is from their source.",
    ),
    "SGLang": (
        "sglang", "serving",
        "Its model runner and its server under the same interpreter, within 1e-2 of PEFT's log-probabilities. Pushes, "
        "and weight updates over gloo.",
        "Tensor parallelism, CUDA graphs and quantised bases.",
    ),
    "llama.cpp": ("llama.cpp", "llama-cpp", "Its converter and forward pass.", "Quantised bases, and Ollama."),
    "mlx-lm": ("mlx-lm", "mlx", "Its forward pass, and its training.", "Apple's hardware."),
    "compressed-tensors": (
        "compressed-tensors", "test",
        "Quantising bases, and decoding our merges.",
        "The checkpoints of ModelOpt, Quark and FBGEMM are imitations.",
    ),
    "bitsandbytes": ("bitsandbytes", "test", "Quantising bases, and the forward pass of QLoRA.", ""),
    "mergekit": ("mergekit", "mergekit benchmarks", "Its extraction, beside ours.", ""),
    "MinIO": (
        "minio-server", "buckets",
        "Reading and writing every format through s3fs, and killed writes.",
        "Other buckets. Mounted buckets, and the Hub's routes for adapters and uploads, are imitations.",
    ),
}  # fmt: skip

TEXT = """# What has been run

This page is written by `tests/docs/tested_page.py`.

Each result is judged by the other tool's own code, on a CPU and mostly on tiny models. **No server or trainer has been
run on a GPU.** Conversion in memory, and merging and streaming of tensors that lie on a GPU, have passed their tests on
an H100, but not in their present code. `--device` and NCCL have not been run on any GPU. `./dev gpu` runs them all.

## Tools

{tools}

## Trainers' files

The tests read steps that were saved by the real save code of {trainers}. Their training loops have not run. The
files of NeMo-RL, NeMo 2, Unsloth, Axolotl, Tinker, torchtune, mistral-finetune, Megatron-FSDP and ART's `TrainerRank`
are imitations, which follow those tools' source.

## Model types

The hand-written families are {families}. A type that is not listed below may still work.

| Cell | Meaning |
|---|---|
| proved | The tool's own code has judged it. A server may still have modules that it cannot apply, which are refused. |
| in part | It is proved, but some modules are refused by name. |
| unproved | It is written, with a note, and `check --for` says `unproved`. |
| refused | It is not written. |

{types}
"""


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def tools():
    script = (ROOT / "dev").read_text().partition("build_fixtures")[0]
    for title, (package, tasks, runs, does_not) in TOOLS.items():
        releases = sorted(set(re.findall(rf"(?<![\w.-]){re.escape(package)}==?([\d.]+)", script)))
        assert package in script and all(
            re.search(rf"^{task}\)", (ROOT / "dev").read_text(), re.M) for task in tasks.split()
        )
        yield (
            title,
            ", ".join(releases) or "the newest",
            ", ".join(f"`{task}`" for task in tasks.split()),
            runs,
            does_not,
        )


def page():
    """With one row for all the types that are alike."""
    types, alike = lora_bridge.models(), defaultdict(list)
    for name, row in types.items():
        alike[tuple(row.values())].append(f"`{name}`")
    order = sorted(alike, key=lambda cells: (cells[0], -cells.count("proved"), cells))
    savers = {
        "verl": "verl",
        "skyrl": "SkyRL",
        "miles": "miles",
        "swift": "ms-swift",
        "automodel": "Automodel",
        "trainer": "Trainer",
    }
    return TEXT.format(
        tools=table(("Tool", "Releases", "Tasks of `./dev`", "What runs", "What does not"), tools()),
        trainers=", ".join(title for name, title in savers.items() if any(FIXTURES.glob(f"runs/{name}*"))),
        families=", ".join(f"`{name}`" for name in sorted(FAMILIES)),
        types=table(
            (*next(iter(types.values())), "`model_type`"), ((*cells, ", ".join(alike[cells])) for cells in order)
        ),
    )


if __name__ == "__main__":
    PAGE.write_text(page())
