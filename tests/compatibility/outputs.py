"""Hashes of what the fixtures convert to, merge into and stream as: python -m tests.compatibility.outputs

Run it only when an output is meant to change, and read the diff of outputs.json. Nothing here depends on the machine,
but Bridge's `.metadata`, `.distcp` and `common.pt` are made by torch's pickler, so their hashes hold for the pinned
torch. A refusal is recorded without its words, which are free to improve.
"""

import hashlib
import json
import logging
import math
import multiprocessing
import re
import tempfile
import zlib
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.fixtures.make_written import WRITTEN
from tests.judges import tiny_models
from tests.support import FIXTURES, case, cases, files, read_json, release_for

RECORD = Path(__file__).with_suffix(".json")
REFUSED = "refused"
CONSUMERS = ("peft", "art", "vllm", "sglang", "megatron-bridge")

ONLY_IN_PEFT = ["visual", "modules_to_save"]
ROUTERS = ["gate", "router", "shared_expert_gate"]
VOCABULARY = ["embed_tokens", "lm_head"]
# format: what to leave out of a fixture that it refuses whole
EXCLUDED = {
    "peft": ROUTERS,
    "megatron": [*ONLY_IN_PEFT, *VOCABULARY],
    "art": [*ONLY_IN_PEFT, *VOCABULARY, *ROUTERS, "shared_expert", "in_proj_a", "in_proj_b"],
    "megatron-bridge": [*ONLY_IN_PEFT, *VOCABULARY, *ROUTERS],
    "verl": [*ONLY_IN_PEFT, *VOCABULARY, *ROUTERS],
    "gguf": [*ONLY_IN_PEFT, *VOCABULARY, *ROUTERS],
    "mlx": [*ONLY_IN_PEFT, *VOCABULARY, *ROUTERS],
    "vllm": [*ONLY_IN_PEFT, *VOCABULARY, *ROUTERS, "kv_b_proj", "feed_forward.experts"],
    "sglang": [*ONLY_IN_PEFT, *VOCABULARY, *ROUTERS, "linear_attn", "q_proj", "k_proj", "v_proj", "kv_a_proj_with_mqa"],
}

NEEDED = {"megatron-bridge": {"bridge_version": "0.8", "tp": 1}, "verl": {"tp": 1}, "vllm": {"vllm_version": "0.36"}}
AMBIGUOUS_FC2 = (
    *("sequential_etp2", "shared_etp2", "per_expert_etp2", "shared_expert_overlap_tp2"),
    *("verl_overlap_tp2", "skyrl_etp2", "skyrl_deepseek_tp2", "miles_etp2"),
)
WRITTEN_FROM = {
    "art": "qwen3_moe-all",
    "megatron": "qwen3_5_moe_vl-all",
    "megatron-bridge": "qwen3_5_moe_vl-all",
    "peft": "qwen3_moe-patterns",
    "peft-0.18": "olmoe-gate_up",
    "sglang": "gpt_oss-all",
    "vllm": "llama4-all",
}

VARIED = ("qwen3_moe-all", "qwen3_moe-patterns", "gpt_oss-all", "deepseek_v3-all", "qwen3_5_moe_vl-all", "gemma4-all")
OPTIONS = [
    {"to": "megatron", "tp": 2},
    {"to": "megatron", "tp": 2, "ep": 2, "pp": 2},
    {"to": "megatron", "tp": 2, "etp": 2},
    {"to": "art", "tp": 2, "ep": 2},
    *({"to": "art", "art_version": f"0.5.{patch}"} for patch in range(18, 24)),
    *({"to": "vllm", "vllm_version": line} for line in ("0.24", "0.25.1", "0.31", "0.35")),
    {"to": "verl", "tp": 2, "bridge_version": "0.6"},
    *({"to": "megatron-bridge", "tp": 2, "ep": 2, "pp": 2, "bridge_version": line} for line in ("0.5", "0.6", "0.8")),
    {"to": "megatron-bridge", "tp": 1, "bridge_version": "0.6", "layer_keys": "stacked"},
    {"to": "megatron-bridge", "tp": 1, "bridge_version": "0.6", "layer_keys": "separate"},
    {"to": "verl", "tp": 2},
    {"to": "peft", "rank": 32},
    {"to": "peft", "alpha": 7},
    {"to": "peft", "dtype": "bfloat16"},
    {"to": "peft", "peft_version": "0.18.1"},
    {"to": "peft", "transformers_version": 4},
    {"to": "vllm", "rank": 32, "alpha": 16, "dtype": "float16"},
    {"to": "sglang", "rank": 32, "alpha": 16, "dtype": "bfloat16"},
]
SELECTIONS = [
    {"include": ["self_attn"]},
    {"include": ["experts", "layers.0"]},
    {"include": ["layers.1"], "exclude": ["o_proj"]},
    {"exclude": ["layers.0"]},
    {"exclude": ["k_proj", "up_proj"]},
]
# (fixtures of one model, their weights)
SUMS = [
    (["qwen3_moe-all"], [0.5]),
    (["qwen3_moe-all", "qwen3_moe-all"], [0.5, 0.5]),
    (["qwen3_moe-all", "qwen3_moe-patterns", "qwen3_moe-all"], [1, -2, 0.25]),
    (["qwen3_moe-down", "qwen3_moe-gate_up", "qwen3_moe-bf16"], [1, 1, 1]),
]

# (the adapter, how the base holds experts, its dtype)
BASES = [
    ("llama-all", "dense", "bfloat16"),
    ("qwen3_moe-all", "stacked", "float32"),
    ("qwen3_moe-all", "stacked", "fp8"),
    ("qwen3_moe-all", "per-expert", "bfloat16"),
    ("qwen3_moe-all", "per-expert", "fp8"),
    ("qwen3_moe-gate_up", "stacked", "bfloat16"),
    ("qwen3_vl_moe-all", "transposed", "bfloat16"),
    ("qwen3_vl_moe-all", "transposed", "fp8"),
    ("gpt_oss-all", "stacked", "bfloat16"),
    ("llama4-all", "stacked", "float32"),
    ("deepseek_v3-all", "per-expert", "bfloat16"),
    ("qwen3_5_moe_vl-all", "stacked", "bfloat16"),
]
STREAM_SWITCHES = [(), ("keep_stacked",), ("only_changed",), ("lora_enabled",), ("only_changed", "lora_enabled")]
FP8_BLOCK = 2

# Shards that were saved together share a random tag, in JSON that may itself be inside a JSON string.
_SAVE_TAG = re.compile(rb'(save\\?": ?\\?")[0-9a-f]{16}')


def short_hash(value):
    text = json.dumps(value, sort_keys=True, default=lambda data: hashlib.sha256(data).hexdigest())
    return hashlib.sha256(text.replace(str(FIXTURES), "FIXTURES").encode()).hexdigest()[:12]


def unless_refused(function, *arguments, **keywords):
    try:
        return function(*arguments, **keywords)
    except LoraBridgeError:
        return REFUSED


def model_of(name):
    """As a dict, the model leaves no path in the output."""
    return read_json(case(name).base / "config.json")


def hash_conversion(source, operation=lora_bridge.convert, **options):
    with tempfile.TemporaryDirectory() as scratch:
        destination = Path(scratch).resolve() / "out"
        done = operation(source, destination, **options)
        written = {name: _SAVE_TAG.sub(rb"\1", data) for name, data in files(destination).items()}
    for folder, word in ((destination, b"DESTINATION"), (FIXTURES, b"FIXTURES")):
        written = {name: data.replace(bytes(folder), word) for name, data in written.items()}
    next_step = done.next_step and done.next_step.replace(str(destination), "DESTINATION")
    return short_hash([written, done.kept, done.changes, next_step])


def hash_conversions(label, adapter, source, flags, **options):
    """Of the whole adapter and, if that is refused, of what is left without the modules that the format may refuse."""
    found = {label: unless_refused(hash_conversion, adapter, **options)}
    if found[label] == REFUSED:
        description = json.dumps(adapter.describe())
        patterns = EXCLUDED[options["to"]]
        if any(re.search(rf"\b{re.escape(pattern)}\b", description) for pattern in patterns):
            fewer = flags | {"exclude": [*flags.get("exclude", ()), *patterns]}
            found[f"{label} excluding"] = unless_refused(hash_conversion, source, **fewer, **options)
    return found


def in_every_format(source, **flags):
    adapter = lora_bridge.open_adapter(source, **flags)  # once, for speed
    found = {"describe": short_hash(adapter.describe())}
    for to in EXCLUDED:
        found |= hash_conversions(to, adapter, source, flags, to=to, **NEEDED.get(to, {}))
    # A consumer gets the whole file, which an adapter that was opened with exclusions no longer is.
    check = partial(lora_bridge.check, source, **flags) if "exclude" in flags else partial(lora_bridge.check, adapter)
    return found | {
        f"for {consumer}": check(consumer=consumer, shapes_only=True, **release_for(consumer)).verdict
        for consumer in CONSUMERS
    }


def with_options(name):
    source, flags, found = case(name), {"model": model_of(name)}, {}
    adapter = lora_bridge.open_adapter(source, **flags)
    for options in OPTIONS:
        label = " ".join(f"{keyword}={value}" for keyword, value in options.items())
        found |= hash_conversions(label, adapter, source, flags, **options)
    return found


def with_selections(source, **flags):
    return {
        json.dumps(selection): unless_refused(hash_conversion, source, to="peft", **flags, **selection)
        for selection in SELECTIONS
    }


def summed(names, weights):
    sources, flags = list(map(case, names)), {"model": model_of(names[0]), "weights": weights}
    return {to: hash_conversion(sources, lora_bridge.combine, to=to, **flags) for to in ("peft", "megatron", "sglang")}


def flags_of_run(folder):
    """Its model, and what its trainer records nowhere."""
    about, flags = read_json(folder / "about.json"), {}
    if (folder / "config.json").exists():
        flags["model"] = read_json(folder / "config.json")
    elif "model" in about:
        flags["model"] = tiny_models.CONFIGS[about["model"]] | about["config"]
    else:
        flags |= {"model": model_of("qwen3-all"), "source_alpha": case("qwen3-all").config["lora_alpha"]}
    if folder.name.startswith(("verl0.7", "trainer_")) or not about.get("exports", True):
        flags["source_alpha"] = 12
    return flags | ({"expert_fc2": "as-trained"} if folder.name in AMBIGUOUS_FC2 else {})


def made_up(name, shape):
    """Values between -1 and 1 from integer arithmetic, which no release or processor changes."""
    index = torch.arange(math.prod(shape)) + zlib.crc32(name.encode()) % 10007
    return ((index * index * 7919 + index * 31) % 8191 - 4095).reshape(shape) / 4096


def base_shapes(name, experts):
    """Of every weight that the model's fullest fixture adapts, and of one that none does."""
    shapes = {}
    for key, update in case(f"{case(name).about['model']}-all").update.items():
        if update.ndim == 3 and experts == "per-expert":
            parent, leaf = key.rsplit(".", 1)
            leaves = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            count, outputs, inputs = update.shape
            for expert in range(count):
                shapes |= {f"{parent}.{expert}.{part}.weight": (outputs // len(leaves), inputs) for part in leaves}
        else:
            shapes[key] = (update.mT if update.ndim == 3 and experts == "transposed" else update).shape
    model = model_of(name)
    norm = next(iter(shapes)).split("layers.")[0] + "norm.weight"
    return shapes | {norm: (model.get("text_config", model)["hidden_size"],)}


def save_base(folder, name, experts, dtype):
    tensors, config = {}, model_of(name)
    for key, shape in sorted(base_shapes(name, experts).items()):
        if dtype == "fp8" and len(shape) > 1:
            grid = (*shape[:-2], *(math.ceil(size / FP8_BLOCK) for size in shape[-2:]))
            tensors[key] = (made_up(key, shape) * 448).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = (made_up(f"{key} scale", grid) + 2) / 1024
        else:
            tensors[key] = made_up(key, shape).to(torch.float32 if dtype == "float32" else torch.bfloat16)
    if dtype == "fp8":
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]}
    folder.mkdir()
    homes = {key: f"model-{index % 2 + 1:05d}-of-00002.safetensors" for index, key in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({key: tensors[key] for key in tensors if homes[key] == home}, folder / home, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def hash_merge(adapters, base, destination, rounding="nearest"):
    done = lora_bridge.merge(adapters, destination, model=base, rounding=rounding)
    (destination / "lora_bridge_merges.json").unlink()  # a record, which the first release did not write
    return short_hash([files(destination), done.merged, done.copied])


def hash_stream(adapter, base, switches):
    stream = refit.WeightStream(base, adapter, rounding="nearest", **dict.fromkeys(switches, True))
    return short_hash(
        [
            (name, str(tensor.dtype), tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
            for name, tensor in stream
        ]
    )


def merged_and_streamed(name, experts, dtype):
    with tempfile.TemporaryDirectory() as scratch:
        base, adapter = save_base(Path(scratch, "base"), name, experts, dtype), case(name)
        found = {
            "merge": unless_refused(hash_merge, adapter, base, Path(scratch, "once")),
            "merge thrice": unless_refused(hash_merge, [adapter] * 3, base, Path(scratch, "thrice")),
            "merge dithered": unless_refused(hash_merge, adapter, base, Path(scratch, "dithered"), "dithered"),
        }
        for switches in STREAM_SWITCHES:
            found[" ".join(["stream", *switches])] = unless_refused(hash_stream, adapter, base, switches)
    return found


@cache
def entries():
    """The name of each line of the record, and the function that computes it."""
    found = {}

    def add_fixture(folder, **flags):
        found[folder.relative_to(FIXTURES).as_posix()] = partial(in_every_format, folder, **flags)

    for saved in [*cases(), *cases("refused/*")]:
        add_fixture(saved.folder, **saved.hints | {"model": read_json(saved.base / "config.json")})
    for about_file in sorted(FIXTURES.glob("bridge/*/about.json")):
        folder, about = about_file.parent, read_json(about_file)
        model = model_of(f"{about['model']}-all") | about["config"]
        if folder.name in AMBIGUOUS_FC2:
            add_fixture(folder, model=model, expert_fc2="as-trained")
            found[f"bridge/{folder.name} as stored"] = partial(
                in_every_format, folder, model=model, expert_fc2="as-stored"
            )
        else:
            add_fixture(folder, model=model)
    for folder, name in WRITTEN_FROM.items():
        add_fixture(FIXTURES / "written" / "v1" / folder, model=model_of(name))
    for folder, (name, _) in WRITTEN[2].items():
        add_fixture(FIXTURES / "written" / "v2" / folder, model=model_of(name))
    for folder in sorted(FIXTURES.glob("runs/*")):
        add_fixture(folder / "run", **flags_of_run(folder))
    for folder in sorted(FIXTURES.glob("mlx/*")):
        add_fixture(folder, model=read_json(folder / "base" / "config.json"))
    found |= {f"selections/{name}": partial(with_selections, case(name), model=model_of(name)) for name in VARIED}
    for folder in (FIXTURES / "runs" / name for name in ("verl_tp2_ep2", "miles_tp2_ep2_pp2", "verl_fsdp2")):
        found[f"selections/{folder.name}"] = partial(with_selections, folder / "run", **flags_of_run(folder))
    found |= {f"sums/{' '.join(names)}": partial(summed, names, weights) for names, weights in SUMS}
    found |= {f"options/{name}": partial(with_options, name) for name in VARIED}
    return found | {f"weights/{' '.join(base)}": partial(merged_and_streamed, *base) for base in BASES}


def line_of(name):
    logging.getLogger("lora_bridge").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    return f"{json.dumps(name)}: {json.dumps(entries()[name]())}"


if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        RECORD.write_text("{\n" + ",\n".join(pool.imap(line_of, entries())) + "\n}\n")
