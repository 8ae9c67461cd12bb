"""`check --for sglang`, against what SGLang's forward pass then does with the same folder."""

import json
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_bridge
from tests.judges.sglang_models import base_of, distance
from tests.support import FIXTURES, LATEST, WEIGHTS, Case, case, save_adapter, without
from tests.tools.bent import drop, export, rename

pytestmark = pytest.mark.suite("sglang")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def verdict(base, folder, **hints):
    hints |= {"shapes_only": True, "model": base.folder, "allow": ["unexplained-files"]}
    return lora_bridge.check(folder, consumer="sglang", **hints).verdict


REAL = {
    "qwen3_moe-all": "dropped",
    "qwen3_moe-all_linear": "dropped",
    "qwen3_moe-all_linear-peft0.18.1-tf4.57.6": "refused",
    "qwen3_moe-embeddings_with_base": "applied",
    "qwen3_moe-patterns": "refused",
    "qwen3_moe-per_expert-peft0.17.1-tf4.57.6": "applied",
    "qwen3_moe-per_expert_gate_up-peft0.18.1-tf4.57.6": "dropped",
    "qwen3_moe-some_experts-peft0.18.1-tf4.57.6": "refused",
    "qwen3_vl_moe-all": "refused",
    "deepseek_v3-per_expert-peft0.18.1-tf4.57.6": "applied",
    "gpt_oss-all": "dropped",
}


@pytest.mark.parametrize("name", REAL)
@pytest.mark.sweep
def test_real_peft_files(name, tmp_path):
    found = case(name)
    base, folder = base_of(found.about["model"]), found.copy(tmp_path)
    assert verdict(base, folder) == base.outcome(folder, found.update) == REAL[name]


# The model, PEFT's target_modules and target_parameters, and the fate.
TRAINED = {
    "a router as a parameter": ("qwen3_moe", ["o_proj"], ["gate.weight"], "dropped"),
    "DeepSeek's router": ("deepseek_v3", ["o_proj"], ["gate.weight"], "dropped"),
    "Mixtral's router": ("mixtral", ["o_proj"], ["gate.weight"], "dropped"),
    "gpt-oss's router": ("gpt_oss", ["o_proj"], ["router.weight"], "dropped"),
    "the shared expert's gate": ("qwen2_moe", ["shared_expert_gate"], None, "refused"),
    "q_a_proj alone": ("deepseek_v3", ["q_a_proj"], None, "refused"),
    "kv_a_proj_with_mqa alone": ("deepseek_v3", ["kv_a_proj_with_mqa"], None, "dropped"),
    "q and v of text-only Qwen3.5": ("qwen3_5", ["q_proj", "v_proj"], None, "refused"),
    "DeltaNet of text-only Qwen3.5": ("qwen3_5", ["out_proj"], None, "refused"),
    "q and v of Qwen3-Next": ("qwen3_next", ["q_proj", "v_proj"], None, "refused"),
    "DeltaNet of Qwen3-Next": ("qwen3_next", ["in_proj_qkvz"], None, "refused"),
    "in_proj_qkv of multimodal Qwen3.5": ("qwen3_5_vl", ["in_proj_qkv", "out_proj"], None, "refused"),
    "q without v": ("llama", ["q_proj"], None, "refused"),
    "v without q": ("llama", ["k_proj", "v_proj", "o_proj"], None, "dropped"),
    "gate without up": ("llama", ["gate_proj"], None, "applied"),
    "up without gate": ("llama", ["up_proj", "o_proj"], None, "dropped"),
}


@pytest.mark.parametrize("name", TRAINED)
@pytest.mark.sweep
def test_some_modules_alone(name, tmp_path):
    model, modules, parameters, fate = TRAINED[name]
    base = base_of(model)
    trained = base.train(modules, parameters)
    folder = trained.copy(tmp_path)
    assert verdict(base, folder) == base.outcome(folder, trained.update) == fate


@pytest.mark.parametrize(("tied", "fate"), [(False, "applied"), (True, "dropped")])
def test_all_linear_enables_the_embedding_and_a_head_of_its_own(tied, fate, tmp_path):
    base = base_of("llama", tie_word_embeddings=True) if tied else base_of("llama")
    trained = base_of("llama").train(["lm_head"] if tied else ["embed_tokens", "lm_head"])
    folder = trained.copy(tmp_path, target_modules="all-linear")
    assert verdict(base, folder) == base.outcome(folder, trained.update) == fate


# The model, a change to our export of its experts, other config fields, and the fate.
BENT_EXPERTS = {
    "not enabled": ("qwen3_moe", dict, {"target_modules": ["o_proj", "gate_proj"]}, "dropped"),
    "up without gate": ("qwen3_moe", drop("gate_proj|down_proj"), {}, "dropped"),
    "gate_proj named w1": ("mixtral", rename("gate_proj", "w1"), {}, "applied"),
    "w1, w2 and w3 as the only targets": ("mixtral", dict, {"target_modules": ["w1", "w2", "w3"]}, "dropped"),
    "a layer past the end": ("qwen3_moe", rename(r"layers\.1", "layers.7"), {}, "refused"),
}


@pytest.mark.parametrize("name", BENT_EXPERTS)
def test_bent_experts(name, tmp_path):
    model, change, fields, fate = BENT_EXPERTS[name]
    base = base_of(model)
    trained = base.train(parameters=EXPERTS)
    done = lora_bridge.convert(trained, to="sglang", model=base.folder)
    folder = save_adapter(tmp_path, change(done.tensors), without(done.config, "lora_bridge") | fields)
    assert verdict(base, folder) == base.outcome(folder, trained.update) == fate


def test_one_expert_with_an_alpha_of_its_own(tmp_path):
    base, found = base_of("qwen3_moe"), case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6")
    folder = found.copy(tmp_path, alpha_pattern={r"experts\.1\.down_proj": found.config["lora_alpha"] / 5})
    shares = torch.tensor([1, 1 / 5, 1, 1])[:, None, None]
    meant = {name: delta * shares if "down_proj" in name else delta for name, delta in found.update.items()}
    assert verdict(base, folder) == base.outcome(folder, meant) == "misread"


@pytest.mark.parametrize(
    ("shared", "fate"),
    [
        ("nothing", "applied"),
        ("(gate|up)_proj.lora_A|down_proj.lora_B", "applied"),
        ("(gate|up)_proj.lora_A", "refused"),
        ("down_proj.lora_B", "dropped"),
    ],
)
def test_stacked_experts_that_share_a_factor(shared, fate, tmp_path):
    base = base_of("qwen3_moe")
    done = lora_bridge.convert(base.train(parameters=EXPERTS), to="sglang", model=base.folder)
    stacks = {
        key.replace("experts.0", "experts"): torch.stack(
            [done.tensors[key.replace("experts.0", f"experts.{expert}")] for expert in range(count)]
        )
        for key in done.tensors
        if "experts.0" in key
        for count in [1 if re.search(shared, key) else 4]
    }
    folder = save_adapter(tmp_path / "stacked", stacks, without(done.config, "lora_bridge"))
    assert verdict(base, folder) == fate

    def delta(layer, module):
        a, b = (stacks[f"base_model.model.{layer}.{module}.lora_{factor}.weight"] for factor in "AB")
        return done.config["lora_alpha"] / done.config["r"] * b @ a

    update = {}
    for layer in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        update[f"{layer}.gate_up_proj"] = torch.cat([delta(layer, "gate_proj"), delta(layer, "up_proj")], 1)
        update[f"{layer}.down_proj"] = delta(layer, "down_proj")
        if fate == "dropped":
            update[f"{layer}.down_proj"][1:] = 0
    assert base.outcome(folder, update) == ("applied" if fate == "dropped" else fate)


@pytest.mark.parametrize(
    ("name", "layout", "fate"),
    [
        ("qwen3_moe", {"ep": 2, "pp": 2}, "applied"),
        ("qwen3_moe", {"tp": 2}, "refused"),
        ("llama", {}, "applied"),
    ],
    ids=str,
)
def test_shards(name, layout, fate, tmp_path):
    base, found = base_of(name), case(f"{name}-all")
    folder = lora_bridge.convert(found, tmp_path / "shards", to="megatron", model=base.folder, **layout).path
    assert verdict(base, folder) == base.outcome(folder, found.update) == fate


def test_shards_with_gated_attention_in_megatrons_order(tmp_path):
    base = base_of("qwen3_5_vl")
    trained = base.train(r".*language_model.*[qkv]_proj")
    folder = export(trained, "megatron", tmp_path / "shards")[0].path
    assert verdict(base, folder) == base.outcome(folder, trained.update) == "misread"


@pytest.mark.parametrize(
    ("variant", "fields", "fate"),
    [
        ("dora", {}, "refused"),
        ("dora", {"use_dora": False}, "refused"),
        ("lora_bias", {}, "dropped"),
        ("modules_to_save", {}, "dropped"),
    ],
    ids=str,
)
def test_tensors_that_are_no_lora_pair(variant, fields, fate, tmp_path):
    base = base_of("llama")
    folder = Case(FIXTURES / "peft" / "refused" / f"llama-{variant}-{LATEST}").copy(tmp_path, **fields)
    pairs = base.train(["q_proj", "k_proj", "v_proj", "o_proj"]).update  # they are seeded by their names
    assert verdict(base, folder) == fate
    assert base.outcome(folder, pairs) == ("applied" if fate == "dropped" else fate)


def test_an_alpha_of_zero_with_the_true_one_stated(tmp_path):
    base, found = base_of("llama"), case("llama-all")
    folder = found.copy(tmp_path, lora_alpha=0)
    assert distance(base.serve(base.line(folder)), base.with_update({})) < base.tolerance
    report = lora_bridge.check(folder, consumer="sglang", source_alpha=found.config["lora_alpha"])
    assert report.verdict == "dropped"
    assert not [finding for finding in report.findings if "pass source_alpha" in str(finding).lower()]


ABSENT = object()
MODULES = ["q_proj", "v_proj", "o_proj"]
RANK, ALPHA = 3, 5
FIELDS = {
    "peft_type": [ABSENT, None, "lora"],
    "r": [float(RANK)],
    "lora_alpha": [ABSENT, None, "5", 5.0, True, -5, 10],
    "use_dora": [ABSENT, None, 0, True, "no"],
    "use_rslora": [ABSENT, None, True],
    "alpha_pattern": [None, {"o_proj": 10}, {"o_proj": ALPHA}, {"down_proj": 10}],
    "rank_pattern": [None, {"o_proj": RANK}],
    "bias": [None, "all"],
    "init_lora_weights": ["gaussian", False],
    "modules_to_save": [["norm"]],
    "layers_to_transform": [[0]],
    "revision": ["main"],
    "target_modules": [
        *(ABSENT, None, [], "all", "all-linear", ".*_proj", "o_proj"),
        *(["o_proj"], ["k_proj"], ["qkv_proj", "attn.o_proj"], ["nothing"], ["mlp"], ["embed_tokens", "nothing"]),
        *([*MODULES, name] for name in ("nothing", "kv_b_proj", "out_proj", "output", "self_attn.gate_proj", "all")),
    ],
}


def text_file(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def tensor_file(name, change):
    """Another weights file, whose tensors follow from the adapter's."""
    save = save_file if name.endswith(".safetensors") else torch.save
    return lambda folder: save(change(load_file(folder / WEIGHTS)), folder / name)


def doubled(tensors):
    return {key: 2 * value for key, value in tensors.items()}


def one_tensor(key, *shape):
    return lambda _: {key: torch.ones(shape)}


def pickled(folder, *beside):
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    for write in beside:
        write(folder)
    (folder / WEIGHTS).unlink()


def index_of(name):
    return text_file("model.safetensors.index.json", json.dumps({"weight_map": {"any": name}}).encode())


FILES = {
    "a new token": text_file("added_tokens.json", b'{"<new>": 64}'),
    "a token of the base": text_file("added_tokens.json", b'{"<old>": 63}'),
    "tokens that are no JSON": text_file("added_tokens.json", b"{"),
    "tokens that are no text": text_file("added_tokens.json", b"\xff"),
    "tokens in a list": text_file("added_tokens.json", b'["<new>"]'),
    "tokens that are null": text_file("added_tokens.json", b"null"),
    "a token with no number": text_file("added_tokens.json", b'{"<new>": "1"}'),
    "a later file": tensor_file("best.safetensors", doubled),
    "an earlier file": tensor_file("adapter_best.safetensors", doubled),
    "a hidden file": tensor_file(".best.safetensors", doubled),
    "a copy": lambda folder: shutil.copy(folder / WEIGHTS, folder / "copy.safetensors"),
    "a damaged file": text_file("partial.safetensors", b"partial"),
    "a value head": tensor_file("value_head.safetensors", one_tensor("v_head.summary.weight", 1, 24)),
    "a norm": tensor_file("norms.safetensors", one_tensor("model.layers.0.input_layernorm.weight", 24)),
    "a deeper layer": tensor_file("norms.safetensors", one_tensor("model.layers.2.input_layernorm.weight", 24)),
    "a base weight": tensor_file("model.safetensors", one_tensor("model.layers.0.self_attn.o_proj.weight", 24, 32)),
    "new embeddings": tensor_file("new_embeddings.safetensors", one_tensor("input_embeddings", 1, 24)),
    "an older pickle": tensor_file("adapter_model.bin", doubled),
    "a pickle alone": pickled,
    "a pickle and Trainer's arguments": lambda folder: pickled(folder, text_file("training_args.bin", b"arguments")),
    "a pickle and a damaged one": lambda folder: pickled(folder, text_file("partial.bin", b"partial")),
    "a pickle and a value head": lambda folder: pickled(folder, FILES["a value head"]),
    "an index of the adapter": index_of(WEIGHTS),
    "an index of a model": index_of("model-00001-of-00002.safetensors"),
}


def variations():
    """Each value and each file alone, then seeded mixtures."""
    yield from (({field: value}, None) for field, values in FIELDS.items() for value in values)
    yield from (({}, name) for name in FILES)
    rng = random.Random(0)
    for _ in range(20):
        fields = {field: rng.choice(FIELDS[field]) for field in rng.sample(sorted(FIELDS), 3)}
        yield fields, rng.choice(sorted(FILES))


def describe(fields, file):
    settings = [f"{field}={'absent' if value is ABSENT else repr(value)}" for field, value in fields.items()]
    return ", ".join([*settings, *filter(None, [file])])


@pytest.fixture(scope="module")
def small_adapter():
    trained = base_of("llama").train(MODULES)
    assert (trained.config["r"], trained.config["lora_alpha"]) == (RANK, ALPHA)
    return trained


@pytest.mark.parametrize(("fields", "file"), [pytest.param(*one, id=describe(*one)) for one in variations()])
@pytest.mark.sweep
def test_varied_configs_and_side_files(fields, file, small_adapter, tmp_path):
    base = base_of("llama")
    config = {field: value for field, value in (small_adapter.config | fields).items() if value is not ABSENT}
    folder = save_adapter(tmp_path, small_adapter.tensors, config)
    if file:
        FILES[file](folder)
    # Where the config has no alpha that we would take, the user states the one that training used.
    hints = {} if type(config.get("lora_alpha")) in (int, float) else {"source_alpha": ALPHA}

    def scale(name):
        patterns = config.get("alpha_pattern") or {}
        alpha = patterns.get(name.split(".")[-2], hints.get("source_alpha") or config["lora_alpha"])
        return alpha / (RANK**0.5 if config.get("use_rslora") else RANK)

    meant = {name: delta * scale(name) * RANK / ALPHA for name, delta in small_adapter.update.items()}
    outcome = base.outcome(folder, meant)
    if outcome == "applied" and file in ("a value head", "a norm"):  # these were trained too, and it passed over them
        outcome = "dropped"
    assert verdict(base, folder, **hints) == outcome
