"""Damaged headers, manifests, configs and metadata: each converts or raises LoraBridgeError.

What converts must give the same update, unless the damage is to something that carries meaning.
FUZZ_ROUNDS and TEST_SEED ask for a longer or another run.
"""

import contextlib
import io
import json
import os
import pickle
import random
import shutil

import pytest
import torch
import yaml

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.suites import SEED
from tests.support import CONFIG, FIXTURES, WEIGHTS, assert_same_update, case, copy_tree, read_json

pytestmark = pytest.mark.stress

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 25))
QWEN = case("qwen3_5_moe_vl-all")
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 4, 7, 64, 2**31, 2**63, 10**400, 0.5, 2.0, 1e308, float("nan"), float("inf")),
    *("", ".", "..", "/", "4", "x" * 5000, "\0", "\x1b[2J", "\ud800", "٣", "²", "(", ".*", "~nobody", "F16", "I8"),
    *(
        [],
        [[]],
        [None],
        [0],
        [1, 2],
        [-1, 2**62],
        ["a"],
        [{}],
        {},
        {"a": {}},
        {"": None},
        {"version": 1},
        {"q_proj": 2},
    ),
]
# Fields that a reader looks at, and that the samples may not have.
OTHER_FIELDS = """
    lora_bridge auto_mapping unsloth_fused_expert_lora lora_B_layout version format orientation packing row_order
    text_config quantization_config per_layer_config mlp_only_layers moe_layers layer_types num_local_experts
    component_sizes export_shard_dim export_shard_strategy __metadata__ normalize_moe_lora transformer
    tensor_model_parallel_size expert_tensor_parallel_size moe_shared_expert_overlap hf_model_id
""".split()  # noqa: SIM905
# The settings that give a scale, a layout or a set of modules.
MEANINGFUL = """
    r lora_alpha use_rslora rank_pattern alpha_pattern peft_version lora_bridge unsloth_fused_expert_lora lora_B_layout
    init_lora_weights alpha dim normalize_moe_lora
""".split()  # noqa: SIM905


def places(node):
    """Every (container, key) in a document, or in the state of unpickled objects."""
    node = getattr(node, "__dict__", node) if type(node).__module__.startswith("torch.distributed") else node
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def bent_text(text, rng):
    parts = text.split(".")
    parts[rng.randrange(len(parts))] = rng.choice([*parts, "", "experts", "0", "9" * 30, "²", "lora_A", "{expert}"])
    return ".".join(parts)


def bent(document, rng):
    for _ in range(rng.choice([1, 1, 2, 3])):
        holder, key = rng.choice(list(places(document)) or [({0: 0}, 0)])
        value, odd, move = holder[key], json.loads(json.dumps(rng.choice(ODD_VALUES))), rng.randrange(6)
        if move == 0:
            del holder[key]
        elif move == 1 and isinstance(key, str):
            holder[bent_text(key, rng)] = holder.pop(key)
        elif move == 2 and isinstance(holder, dict):
            holder[rng.choice(OTHER_FIELDS)] = odd
        elif move == 3 and isinstance(value, str | int):
            holder[key] = bent_text(value, rng) if isinstance(value, str) else value + rng.choice([-1, 1, value])
        else:
            holder[key] = odd
    return document


def bent_bytes(data, rng):
    start = rng.randrange(len(data))
    return data[:start] + rng.randbytes(rng.choice([0, 1, 1, 4])) + data[start + rng.choice([1, 1, 4, len(data)]) :]


def damaged(path, data, rng):
    if path.match("adapter_*.pt") and rng.random() < 0.6:
        with io.BytesIO() as file:
            torch.save(bent(torch.load(io.BytesIO(data), weights_only=True), rng), file)
            return file.getvalue()
    if rng.random() < 0.2 or path.suffix in (".distcp", ".txt", ".bin", ".pt"):
        return bent_bytes(data, rng)
    if path.suffix == ".json":
        return json.dumps(bent(json.loads(data), rng)).encode()
    if path.suffix == ".yaml":
        return yaml.safe_dump(bent(yaml.safe_load(data), rng)).encode()
    if path.name == ".metadata":
        try:
            return pickle.dumps(bent(pickle.loads(data), rng))
        except (AttributeError, RuntimeError):  # torch will not pickle some of what we bend
            return bent_bytes(data, rng)
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(bent(json.loads(data[8:end]), rng)).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def meaning(path, data):
    """What of a file may rightly change the update. The rest only says where things are, or says it twice."""
    if path.suffix == ".safetensors":
        return data[8 + int.from_bytes(data[:8], "little") :]
    if path.suffix in (".distcp", ".pt"):
        return data if len(data) == path.stat().st_size else None  # changed in place, perhaps in a value
    if path.name in (CONFIG, "run_config.yaml"):
        return [
            (key, holder[key])
            for holder, key in places((json.loads if path.name == CONFIG else yaml.safe_load)(data))
            if key in MEANINGFUL
        ]
    return data if path.name == "config.json" else None


def fuzz(path, use, out):
    """`use` returns the update. Given a source of chance, it tries other operations too."""
    data, expected = path.read_bytes(), use(None)
    for number in range(ROUNDS):
        shutil.rmtree(out, ignore_errors=True)
        rng = random.Random(f"{SEED} {path.name} {number}")
        changed = damaged(path, data, rng)
        path.write_bytes(changed)
        try:
            found = use(rng)
        except LoraBridgeError as error:
            assert str(error).replace("\n", "").isprintable()
            assert not out.exists()
            continue
        path.write_bytes(data)
        if meaning(path, changed) in (None, meaning(path, data)):
            assert_same_update(found, expected)
    path.write_bytes(b"[")
    shutil.rmtree(out, ignore_errors=True)
    with pytest.raises(LoraBridgeError):
        use(None)


def products(tensors, scale):
    return {key: scale * tensors[key.replace("lora_A", "lora_B")] @ a for key, a in tensors.items() if "lora_A" in key}


def merging(source, base, out):
    return lambda _: load_checkpoint(lora_bridge.merge(source, out, model=base).path)


def converting(source, out, **hints):
    def use(rng):
        if rng:
            lora_bridge.check(source, consumer=rng.choice(["peft", "vllm", "sglang", "art"]), shapes_only=True, **hints)
            json.dumps(lora_bridge.open_adapter(source, **hints).describe())
            with contextlib.suppress(LoraBridgeError):
                lora_bridge.convert(source, out, to=rng.choice(["peft", "megatron", "vllm", "verl"]), **hints)
                shutil.rmtree(out)
            assert not out.exists()
        update = lora_bridge.convert(source, to="megatron", **hints)
        return products(update.tensors, update.config["lora_alpha"] / update.config["r"])

    return use


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
@pytest.mark.parametrize("name", ["qwen3_moe-patterns", "qwen3_moe-some_experts-peft0.18.1-tf4.57.6"])
def test_peft_files(name, file, tmp_path):
    source = case(name).copy(tmp_path / "source")
    fuzz(source / file, converting(source, tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize("file", [CONFIG, WEIGHTS])
def test_peft_files_with_more_than_pairs(file, tmp_path):
    found = case("refused/llama-dora")
    source, base = (
        found.copy(tmp_path / "source"),
        save_checkpoint(tmp_path / "base", published_tensors(found), found.base),
    )
    fuzz(source / file, merging(source, base, tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize("family", ["qwen3_5_moe_vl", "qwen3_next", "deepseek_v3", "gemma4", "llama4", "gpt_oss"])
def test_model_configs(family, tmp_path):
    found = case(f"{family}-all")
    base = copy_tree(found.base, tmp_path / "base")
    fuzz(base / "config.json", converting(found, tmp_path / "out", model=base), tmp_path / "out")


@pytest.mark.parametrize("file", ["adapter_manifest-02-of-04.json", "adapter_model-01-of-04.safetensors"])
def test_shards(file, tmp_path):
    lora_bridge.convert(QWEN, tmp_path / "source", to="megatron", tp=2, ep=2, etp=2, model=QWEN.base)
    fuzz(tmp_path / "source" / file, converting(tmp_path / "source", tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize(
    "file", [".metadata", "run_config.yaml", "__0_0.distcp", "../latest_checkpointed_iteration.txt"]
)
def test_bridge_checkpoints(file, tmp_path):
    from tests.judges.tiny_models import CONFIGS

    run = copy_tree(FIXTURES / "bridge" / "qwen3_5_tp2_ep2", tmp_path / "run")
    about = read_json(run / "about.json")
    use = converting(run, tmp_path / "out", model=CONFIGS[about["model"]] | about["config"])
    fuzz(run / "iter_0000001" / file, use, tmp_path / "out")


@pytest.mark.parametrize("file", ["adapter_tp0_pp0_cp0_dp0_ep0_etp0.pt", "adapter_tp1_pp0_cp0_dp0_ep0_etp0.pt"])
def test_megatron_rank_files(file, tmp_path):
    run = copy_tree(FIXTURES / "runs/skyrl_canonical_tp2/run", tmp_path / "run")
    shutil.rmtree(run / "global_step_3/policy/lora_adapter", ignore_errors=True)
    fuzz(run / "global_step_3/policy" / file, converting(run, tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize("name", ["verl_fsdp2", "verl_fsdp1_sharded_tensors"])
def test_fsdp_rank_files(name, tmp_path):
    run = copy_tree(FIXTURES / "runs" / name / "run", tmp_path / "run")
    fuzz(next(run.rglob("model_*_rank_1.pt")), converting(run, tmp_path / "out"), tmp_path / "out")


@pytest.mark.parametrize("file", ["model.safetensors.index.json", "model-00001-of-00003.safetensors", "config.json"])
def test_base_checkpoints(file, tmp_path):
    found = case("qwen3_moe-all")
    base = save_checkpoint(tmp_path / "base", published_tensors(found), found.base)
    fuzz(
        base / file,
        merging(found, base, tmp_path / "out"),
        tmp_path / "out",
    )
