"""Our exports in vLLM's engine, started with the flags that we print: its log-probabilities must be PEFT's."""

import re

import pytest
import torch

import lora_bridge
from lora_bridge.architectures import families
from lora_bridge.tools.vllm.model_types import PROVED
from tests.judges import tiny_models, vllm_server
from tests.judges.vllm_bases import PROMPT, base_of
from tests.judges.vllm_engine import parse
from tests.support import LATEST, case, cases, save_adapter
from tests.tools.bent import export

pytestmark = pytest.mark.suite("vllm")

FAMILIES = list(tiny_models.CONFIGS)
WITH_EXPERTS = [name for name in FAMILIES if any(".experts." in key for key in case(f"{name}-all").update)]
LLAMA4 = ["llama4", "llama4_vl"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# Nothing is left of these once Llama 4's experts are left out.
NOTHING_TO_SERVE = cases("llama4-experts-*")


def assert_served(base, source, expected):
    done = lora_bridge.convert(source, source.with_name("served"), to="vllm")
    assert base.outcome(done.path, expected, done.next_step) == "applied"
    assert lora_bridge.check(done.path, consumer="vllm").verdict == "applied"
    return done


@pytest.mark.parametrize("found", [found for found in cases() if found not in NOTHING_TO_SERVE], ids=str)
@pytest.mark.sweep(f"qwen3_5_moe_vl-all-{LATEST}")
def test_the_export_of_a_fixture_gives_what_pefts_merge_gives(found, tmp_path):
    base = base_of(found.about["model"])
    done, update = export(found, "vllm", tmp_path / "out")
    assert base.outcome(done.path, base.plus(update), done.next_step) == "applied"
    assert lora_bridge.check(done.path, consumer="vllm", model=found.base).verdict == "applied"
    assert not {"rank_pattern", "alpha_pattern", "use_rslora"} & done.config.keys()  # vLLM 0.19 would ignore them


def test_every_family_has_a_fixture_and_so_is_run():
    run = {lora_bridge.open_adapter(found, **found.hints).describe()["family"] for found in cases(f"*-all-{LATEST}")}
    assert run == {name for name in PROVED if PROVED[name].reload} == PROVED.keys() & families.FAMILIES.keys()


@pytest.mark.sweep
@pytest.mark.parametrize("family", [family for family in WITH_EXPERTS if family not in LLAMA4])
def test_the_experts_alone(family, tmp_path):
    base = base_of(family)
    assert_served(base, tmp_path / "source", base.adapt(tmp_path / "source", target_parameters=EXPERTS))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("qwen2", "k_proj up_proj"),
        ("gemma4", "k_proj"),  # which gives the values too
        ("llama4", "k_proj"),
        ("deepseek_v3", "kv_a_proj_with_mqa"),
        ("qwen3_5", "in_proj_qkv in_proj_a"),
        ("qwen3_5_vl", "in_proj_qkv in_proj_b"),
        ("qwen3_5_vl", "in_proj_z"),
        ("qwen3_next", "in_proj_ba"),
    ],
)
def test_part_of_a_matrix_that_vllm_holds_fused(family, modules, tmp_path):
    base = base_of(family)
    expected = base.adapt(tmp_path / "source", target_modules=modules.split())
    done = assert_served(base, tmp_path / "source", expected)
    older_releases_fail = "in_proj_qkv" in modules or "in_proj_z" in modules
    assert not any("in_proj_qkv" in note for note in done.notes)
    if family == "qwen3_5_vl":  # 0.24 has no class for the others
        notes = lora_bridge.convert(tmp_path / "source", to="vllm", vllm_version="0.24.0").notes
        assert any("in_proj_qkv" in note and "in_proj_z" in note for note in notes) == older_releases_fail


def assert_served_or_refused(base, source, expected, outcome):
    """We foretell the fate of PEFT's own file, and export it only if vLLM applies it."""
    embeddings = "embed_tokens" in expected.peft_config["default"].target_modules
    line = "--enable-lora" + (" --enable-lora-embedding-modules" if embeddings else "")
    assert base.outcome(source, expected, line) == outcome
    assert lora_bridge.check(source, consumer="vllm").verdict == outcome
    if outcome == "applied":
        assert_served(base, source, expected)
    else:
        with pytest.raises(lora_bridge.LoraBridgeError, match="vLLM cannot apply"):
            lora_bridge.convert(source, to="vllm")


@pytest.mark.sweep
@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_the_router_alone(family, tmp_path):
    base = base_of(family)
    if family.startswith("gemma4"):
        targets = {"target_modules": ["router.proj"]}
    else:
        targets = {"target_parameters": ["mlp.gate.weight", "router.weight"]}
    expected = base.adapt(tmp_path / "source", **targets)
    if family == "mixtral":  # vLLM knows its router by an older name, which only our export has
        assert_served(base, tmp_path / "source", expected)
    else:
        ignored = re.match("qwen|olmoe|deepseek", family)
        assert_served_or_refused(base, tmp_path / "source", expected, "dropped" if ignored else "applied")


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_vl"])
def test_the_shared_experts_gate_alone(family, tmp_path):
    base = base_of(family)
    expected = base.adapt(tmp_path / "source", target_modules=["shared_expert_gate"])
    assert_served_or_refused(base, tmp_path / "source", expected, "refused" if family == "qwen2_moe" else "applied")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep
def test_the_embedding_and_the_head(family, tmp_path):
    base = base_of(family)
    expected = base.adapt(tmp_path / "source", target_modules=["embed_tokens", "lm_head"])
    refused = re.match("deepseek|gemma4|glm4|gpt_oss|mistral|qwen3_next", family)
    assert_served_or_refused(base, tmp_path / "source", expected, "refused" if refused else "applied")


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3_5"])
def test_the_embedding_and_the_head_where_they_are_tied(family, tmp_path):
    base = base_of(family, tie_word_embeddings=True)
    expected = base.adapt(tmp_path / "source", target_modules=["embed_tokens", "lm_head"])
    assert_served(base, tmp_path / "source", expected)


def test_kv_b_proj_is_applied_when_decoding_but_not_to_the_prompt(tmp_path):
    base = base_of("deepseek_v3")
    expected = base.adapt(tmp_path / "source", target_modules=["kv_b_proj"])
    assert_served_or_refused(base, tmp_path / "source", expected, "dropped")
    with base.engine() as engine:
        # A prompt of one token takes the path of decoding too.
        decoded = engine.score(PROMPT[:1], engine.load(tmp_path / "source"), decode=3)
    assert base.agrees(decoded, expected)


def with_the_score_misplaced(base, update):
    """Llama 4, whose experts take `score · x`, as vLLM adapts it: gate and up see `x`, and down is weighted again."""
    model = base.plus({})
    ((path, block),) = [(path, module) for path, module in model.named_modules() if hasattr(module, "experts")]
    gate_up, down = (update[f"{path}.{name}"] for name in EXPERTS)

    def forward(hidden):
        x = hidden.flatten(0, -2)
        scores, logits = block.router(x)
        score = scores.T[..., None]  # [expert, token, 1], and 0 where the expert is not chosen
        gate, up = (score * x @ block.experts.gate_up_proj + (score > 0) * x @ gate_up).chunk(2, -1)
        inner = torch.nn.functional.silu(gate) * up
        return block.shared_expert(x) + (inner @ block.experts.down_proj + score * inner @ down).sum(0), logits

    block.forward = forward
    return model


@pytest.mark.sweep
@pytest.mark.parametrize("family", LLAMA4)
@pytest.mark.parametrize("adapted", EXPERTS)
def test_no_export_of_llama_4s_experts_can_be_right(family, adapted, tmp_path):
    base, found = base_of(family), case(f"{family}-all")
    update = {key: delta * key.endswith(adapted) for key, delta in found.update.items() if ".experts." in key}
    folder = save_per_expert(tmp_path / "per expert", update, base.checkpoint)
    assert lora_bridge.check(folder, consumer="vllm").verdict == "misread"
    with base.engine() as engine:
        scores = engine.score(PROMPT, engine.load(folder))
    assert not base.agrees(scores, base.plus(update))
    assert base.agrees(scores, with_the_score_misplaced(base, update))


def save_per_expert(folder, update, checkpoint, rank=3):
    """Llama 4's `[E, in, out]` updates, as the pairs that vLLM loads."""
    tensors = {}
    for name, stack in update.items():
        parent, _, parameter = name.rpartition(".")
        leaves = ["gate_proj", "up_proj"] if parameter == "gate_up_proj" else [parameter]
        for expert, matrix in enumerate(stack):
            for leaf, part in zip(leaves, matrix.T.chunk(len(leaves)), strict=True):
                a = torch.linalg.svd(part).Vh[:rank]
                module = f"base_model.model.{parent}.{expert}.{leaf}"
                tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": part @ a.T}
    return save_adapter(folder, tensors, {"r": rank, "lora_alpha": rank, "target_modules": ["experts"]}, checkpoint)


@pytest.mark.parametrize("found", [*NOTHING_TO_SERVE, case("llama4-all"), case("llama4_vl-all")], ids=str)
@pytest.mark.sweep
def test_llama_4s_experts_are_refused_with_a_way_out(found):
    with pytest.raises(lora_bridge.LoraBridgeError, match=r"(?s)cannot apply \S+experts\.gate_up_proj.*bridge\.merge"):
        lora_bridge.convert(found, to="vllm", **found.hints)


@pytest.mark.parametrize("rank", [9, 200])
def test_the_printed_rank_is_one_that_vllm_takes(rank, tmp_path):
    found, base = case("qwen3-all"), base_of("qwen3")
    done = lora_bridge.convert(found, tmp_path / "out", to="vllm", model=found.base, rank=rank)
    assert base.outcome(done.path, base.plus(found.update), done.next_step) == "applied"


@pytest.mark.parametrize(
    ("name", "plain"),
    [("my adapter", True), ("lr=1e-4", True), ("l'été", True), ("a,b", False), ("a\u3000b", False), ('"\n\\', False)],
    ids=ascii,
)
def test_vllm_finds_the_folder_in_the_printed_line(name, plain, cli, tmp_path):
    found = case("qwen3-all")
    printed = cli("convert", found, tmp_path / name, "--to", "vllm", "--model", found.base).out
    line = printed[printed.index("vllm serve") :]
    (module,) = parse(line).lora_modules
    assert (module.name, module.path) == ("adapter", str(tmp_path / name))
    assert "adapter=" in line if plain else line.isascii()


def test_the_printed_line_serves_the_adapter_over_http(cli, tmp_path):
    found, base = case("qwen3_moe-all"), base_of("qwen3_moe")
    out = tmp_path / "lr=1e-4,r=3 run\u3000one"
    printed = cli("convert", found, out, "--to", "vllm", "--model", base.checkpoint).out
    with vllm_server.serve(printed[printed.index("vllm serve") :]) as server:
        bare, adapted = (server.score(PROMPT, model) for model in (str(base.checkpoint), "adapter"))
    assert bare.distance(base.model) <= base.tolerance
    assert base.agrees(adapted, base.plus(found.update))
