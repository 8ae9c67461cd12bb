"""`check --for vllm` against what vLLM's engine then does with the same folder."""

import random
import re
import shlex
from dataclasses import fields

import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_bridge
from tests.judges import peft_loader, tiny_models
from tests.judges.vllm_bases import PROMPT, base_of
from tests.support import CONFIG, WEIGHTS, case, cases, read_json, renamed, save_adapter, without
from tests.tools.bent import BY_EXPERT, bend, drop, export, rename

# isort: split
from vllm.lora.peft_helper import PEFTHelper

pytestmark = pytest.mark.suite("vllm")

SHORT_PROMPT = PROMPT[:3]  # enough where no expert is adapted, and quicker
# What may be missing, when vLLM has dropped part of an adapter.
PARTS = [r"mlp\.gate\.|kv_b_proj", r"\.experts\.", r"layers\.1\."]


def advised_flags(report):
    advice = [note.removeprefix("serve it with") for note in report.notes if note.startswith("serve it with")]
    # Where we advise none, it must fail with the most generous.
    return advice[0] if advice else "--enable-lora --max-lora-rank 512"


def outcome(found, folder, report):
    base = base_of(found.about["model"])
    partial = (base.plus(without(found.update, part)) for part in PARTS)
    line = advised_flags(report) if report.verdict in ("applied", "refused") else "--enable-lora"
    return base.outcome(folder, base.plus(found.update), line, partial)


@pytest.mark.parametrize("found", cases(), ids=str)
@pytest.mark.sweep
def test_real_peft_files(found):
    report = lora_bridge.check(found, consumer="vllm", shapes_only=True, **found.hints)
    if "embeddings_with_base" in str(found):  # only the base's weights tell whether the saved embedding was trained
        assert report.verdict == "unproved"
        report = lora_bridge.check(found, consumer="vllm", model=base_of(found.about["model"]).checkpoint)
    assert report.verdict == outcome(found, found.folder, report)


def with_a_rank_for_one_expert(tensors):
    return {
        key: (value[:2] if "lora_A" in key else value[:, :2]) if "experts.1.up_proj" in key else value
        for key, value in tensors.items()
    }


BENT = {
    "no PEFT prefix": ("llama-all", None, rename(r"base_model\.model\.", ""), {}, "applied"),
    "Mixtral's experts under mlp": ("mixtral-all", "vllm", rename("block_sparse_moe", "mlp"), {}, "dropped"),
    "B packed by expert": ("qwen3_5_moe_vl-all", None, *BY_EXPERT, "misread"),
    "an r that is not the tensors'": ("qwen3-all", None, dict, {"r": 8}, "misread"),
    "a fused r that is not the tensors'": ("gpt_oss-all", None, dict, {"r": 8}, "misread"),
    "a layer past the end": ("qwen3-all", None, rename(r"layers\.1", "layers.7"), {}, "dropped"),
    "an MTP layer": ("qwen3-all", None, rename(r"model\.layers\.1", "mtp.layers.0"), {}, "dropped"),
    "only the inner wrapper": ("gpt_oss-all", None, drop(r"experts\.lora"), {}, "dropped"),
    "a missing expert": ("qwen3_moe-all", "vllm", drop(r"experts\.2\."), {}, "refused"),
    "no down_proj": ("qwen3_moe-all", "vllm", drop("down_proj"), {}, "refused"),
    "one expert of another rank": (
        "qwen3_moe-all",
        "vllm",
        with_a_rank_for_one_expert,
        {"rank_pattern": {"experts.1.up_proj": 2}},
        "refused",
    ),
    "the adapter's name": ("llama-all", None, rename(r"\.weight", ".default.weight"), {}, "refused"),
    "Llama 4's q and k as PEFT has them": ("llama4-all", None, drop(r"\.experts\."), {}, "misread"),
}


@pytest.mark.parametrize("name", BENT)
def test_bent_files(name, tmp_path):
    found, folder = bend(*BENT[name][:4], tmp_path / "bent")
    report = lora_bridge.check(folder, consumer="vllm")
    assert report.verdict == outcome(found, folder, report) == BENT[name][-1]
    assert report.ok == (report.verdict == "applied")


@pytest.mark.parametrize("family", tiny_models.CONFIGS)
@pytest.mark.sweep
def test_other_prefixes_before_the_layers(family, tmp_path):
    """Each prefix gets a module of its own, so that one forward pass shows which of them vLLM follows."""
    found, base = case(f"{family}-all"), base_of(family)
    prefixes = ("", "model.", "model.language_model.", "language_model.model.")
    weights = [name for name in found.update if not re.search(r"\.(experts|[qk]_proj|kv_b_proj)\.", name)]
    tensors, foretold = {}, {}
    for prefix, weight in zip(prefixes, weights[: len(prefixes)], strict=True):
        pair = {key: value for key, value in found.tensors.items() if weight.removesuffix("weight") in key}
        pair = renamed(pair, r"^.*?layers", f"base_model.model.{prefix}layers")
        alone = lora_bridge.open_adapter(pair, found.config, model=found.base, allow=["missing-layers"])
        verdict = lora_bridge.check(alone, consumer="vllm", shapes_only=True).verdict
        assert verdict in ("applied", "dropped")
        tensors |= pair
        foretold[weight] = found.update[weight] * (verdict == "applied")
    folder = save_adapter(tmp_path, tensors, found.config)
    assert base.outcome(folder, base.plus(foretold), prompt=SHORT_PROMPT) == "applied"


def test_a_pattern_that_peft_matches_and_vllm_does_not(tmp_path):
    base = base_of("gpt_oss")
    expected = base.adapt(tmp_path, target_parameters=["router.weight"], alpha_pattern={"router.weight": 9})
    assert lora_bridge.check(tmp_path, consumer="vllm").verdict == base.outcome(tmp_path, expected) == "misread"


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("mixtral-all", None),
        ("qwen3_moe-all_linear", r"mlp\.gate\."),
        ("llama4-all", r"\.experts\."),
        ("deepseek_v3-all", "kv_b_proj"),
        ("deepseek_v3-router", r"mlp\.gate\."),
    ],
)
def test_the_printed_command_mends_it(name, left_out, cli, tmp_path):
    found = case(name)
    base = base_of(found.about["model"])
    report = lora_bridge.check(found.copy(tmp_path / "as it is"), consumer="vllm")
    assert cli(*shlex.split(report.command)[1:]).status == 0
    expected = base.plus(without(found.update, left_out) if left_out else found.update)
    assert base.outcome(tmp_path / "as it is-vllm", expected) == "applied"


@pytest.mark.parametrize("to", ["megatron", "sglang"])
def test_shards_and_sglang_exports_are_refused(to, tmp_path):
    found = case("qwen3_5_vl-all")
    folder = export(found, to, tmp_path / to)[0].path
    report = lora_bridge.check(folder, consumer="vllm", model=found.base)
    assert report.verdict == outcome(found, folder, report) == "refused"


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_experts_on_a_quantised_base_get_a_note(method):
    """No such kernel runs on a CPU, so all that we can do is say so."""
    found = case("gpt_oss-all")
    plain = read_json(found.base / "config.json")
    quantised = plain | {"quantization_config": {"quant_method": method}}
    for model, exclude, noted in ((quantised, [], True), (quantised, ["experts"], False), (plain, [], False)):
        done = lora_bridge.convert(found, to="vllm", model=model, exclude=exclude)
        report = lora_bridge.check(lora_bridge.open_adapter(done.tensors, done.config, model=model), consumer="vllm")
        assert [method in str(notes) for notes in (done.notes, report.notes)] == [noted, noted]


ABSENT = object()
ALPHA = 5
# For each field, the values to try besides ABSENT and null.
VALUES = {
    "r": [3.0, "3", 0],
    "lora_alpha": [5.0, 0, 7, -5, "5", True, [5]],
    "target_modules": [[], "all-linear", ["q_proj"], ["nothing"]],
    "bias": ["all", "lora_only", "None", False],
    "modules_to_save": [[], ["norm"], ["score"], ["classifier", "score"], "score"],
    "task_type": ["SEQ_CLS", "FEATURE_EXTRACTION", 7],
    "use_rslora": [False, 0, True, "no"],
    "use_dora": [False, True, "false"],
    "lora_bias": [False, True, 1],
    "init_lora_weights": [False, 0, "true", "Gaussian", "eva", "orthogonal", "mica", "nora", "lora_ga", "pissa", ""],
    "alora_invocation_tokens": [[], [3]],
    "layer_replication": [[], [[0, 1]]],
    "use_bdlora": [{}, {"nblocks": 2}],
    "use_qalora": [False, True],
    "rank_pattern": [{}, {"o_proj": 3}, {"o_proj": 3.0}, {"nothing": 40}, {"nothing": 513}],
    "alpha_pattern": [{}, {"o_proj": ALPHA}, {"nothing": 0.5}],
    "vllm_lora_scaling_factor": [9],
    "vllm_max_position_embeddings": [1],
    # vLLM reads none of these.
    "peft_type": ["lora"],
    "exclude_modules": [["o_proj"]],
    "layers_to_transform": [[0]],
    "fan_in_fan_out": [True],
    "a_field_of_the_future": [1],
}


def stale_weights(folder, name):
    save = save_file if name.endswith(".safetensors") else torch.save
    save({key: value * 2 for key, value in load_file(folder / WEIGHTS).items()}, folder / name)


def moved_weights(folder, name):
    tensors = load_file(folder / WEIGHTS)
    (save_file if name.endswith(".safetensors") else torch.save)(tensors, folder / name)
    (folder / WEIGHTS).unlink()
    return folder / name


def weights_beside_stale_ones(folder, name):
    stale_weights(folder, "stale.safetensors")
    ours = moved_weights(folder, name)
    (folder / "stale.safetensors").rename(folder / WEIGHTS)
    return ours


def side_file(folder, name):
    (folder / name).write_text('{"<added>": 64}')


def encoded_config(folder, encoding):
    (folder / CONFIG).write_text((folder / CONFIG).read_text(), encoding=encoding)


# Each changes a folder. It may return the file to name to `check` in place of the folder.
FILES = [
    (side_file, "added_tokens.json"),
    (side_file, "tokenizer_config.json"),
    (side_file, "new_embeddings.safetensors"),
    (stale_weights, "adapter_model.bin"),
    (stale_weights, "adapter_model.pt"),
    (moved_weights, "adapter_model.bin"),
    (moved_weights, "adapter_model.pt"),
    (moved_weights, "step_100.safetensors"),
    (weights_beside_stale_ones, "adapter_model.bin"),
    (weights_beside_stale_ones, "step_100.safetensors"),
    (encoded_config, "utf-8-sig"),
    (encoded_config, "utf-16"),
]


def variations():
    """Each value and each file alone, some that matter together, and then seeded mixtures."""
    choices = [(field, value) for field, values in VALUES.items() for value in (ABSENT, None, *values)]
    yield from ((dict([choice]), None) for choice in choices)
    yield from (({}, files) for files in FILES)
    yield from (({"r": rank, "rank_pattern": {"o_proj": 3}}, None) for rank in (1, 64, 600))
    yield from (({"lora_alpha": alpha, "alpha_pattern": {"o_proj": ALPHA}}, None) for alpha in (0, 7, None))
    rng = random.Random(0)
    yield from ((dict(rng.sample(choices, 3)), rng.choice([None, *FILES])) for _ in range(40))


def describe(variation):
    changes, files = variation
    words = [f"no {field}" if value is ABSENT else f"{field}={value!r}" for field, value in changes.items()]
    return ", ".join([*words, *([f"{files[0].__name__} {files[1]}"] if files else [])])


def test_every_field_that_vllm_reads_is_varied():
    assert {field.name for field in fields(PEFTHelper)} <= VALUES.keys()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An adapter's tensors and config, and PEFT's model by whether the config says rsLoRA."""
    base, folder = base_of("qwen3", num_hidden_layers=1, layer_types=None), tmp_path_factory.mktemp("trained")
    lora = {"target_modules": ["o_proj"], "lora_alpha": ALPHA}
    models = {rslora: base.adapt(folder, use_rslora=rslora, **lora) for rslora in (True, False)}
    return base, load_file(folder / WEIGHTS), read_json(folder / CONFIG), models


@pytest.mark.parametrize("variation", list(variations()), ids=describe)
@pytest.mark.sweep
def test_varied_configs_and_side_files(variation, trained, cli, tmp_path):
    (changes, files), (base, tensors, config, models) = variation, trained
    config = {field: value for field, value in (config | changes).items() if value is not ABSENT}
    folder = save_adapter(tmp_path / "varied", tensors, config)
    source = (files and files[0](folder, files[1])) or folder
    hints = {"source_alpha": ALPHA, "allow": ["unexplained-files"]}
    report = lora_bridge.check(source, consumer="vllm", shapes_only=True, **hints)
    if report.verdict == "invalid":  # which claims nothing of vLLM, and is for what we cannot read ourselves
        assert {"r", "use_rslora", "layer_replication"} & changes.keys()
        with pytest.raises(lora_bridge.LoraBridgeError):
            lora_bridge.open_adapter(source, source_alpha=ALPHA)
        return
    expected = models[bool(config.get("use_rslora"))]
    seen = base.outcome(folder, expected, advised_flags(report), prompt=SHORT_PROMPT)
    if config.get("init_lora_weights") == "lora_ga" and seen == "applied":
        assert report.verdict == "misread"  # LoRA-GA trains on a changed base, and vLLM adds the pair to the original
        return
    assert report.verdict == seen
    if report.command:
        assert cli(*shlex.split(report.command)[1:]).status == 0
        if config.get("init_lora_weights") == "pissa":  # PEFT takes its starting pair out of the base
            plain = save_adapter(tmp_path / "plain", tensors, config | {"lora_alpha": ALPHA})
            expected = peft_loader.load(base.model, plain, strict=False)
        assert base.outcome(tmp_path / "varied-vllm", expected, prompt=SHORT_PROMPT) == "applied"


@pytest.mark.parametrize("field", ["arrow_config", "kasa_config"])
def test_a_variant_that_vllm_has_not_heard_of_is_taken_for_a_plain_lora(field, trained, tmp_path):
    base, tensors, config, models = trained
    folder = save_adapter(tmp_path, tensors, config | {field: {"top_k": 1}})
    assert base.outcome(folder, models[False]) == "applied"
    assert lora_bridge.check(folder, consumer="vllm").verdict == "misread"
