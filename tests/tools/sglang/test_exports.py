"""`--to sglang`, judged by SGLang's forward pass, launched from the line that we print."""

import shlex
from types import SimpleNamespace

import msgspec
import pytest

import lora_bridge
from lora_bridge.architectures.derived import spec_of
from lora_bridge.architectures.families import FAMILIES
from lora_bridge.operations.exports import export_for
from lora_bridge.servers.server import ListedModel
from lora_bridge.tools.sglang import uploads
from lora_bridge.tools.sglang.client import SglangServer, _Flags
from lora_bridge.tools.sglang.model_types import MODELS as KNOWN_MODELS
from lora_bridge.tools.sglang.model_types import sglang_model
from tests.judges import sglang_engine, tiny_models
from tests.judges.sglang_models import base_of, distance
from tests.support import FIXTURES, case, read_json
from tests.tools.bent import export

pytestmark = pytest.mark.suite("sglang")

MODELS = [name for name in tiny_models.CONFIGS if not name.startswith(("llama4", "gemma4"))]
WITH_EXPERTS = [name for name in MODELS if spec_of(tiny_models.CONFIGS[name]).experts]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def assert_export_is_applied(base, trained, folder):
    """Returns the modules that the export had to leave out."""
    done, rest = export(trained, "sglang", folder)
    left_out = trained.update.keys() - rest.keys()
    base.assert_same(base.serve(done.next_step), base.with_update(rest) if left_out else base.from_peft(trained.folder))
    assert lora_bridge.check(done.path, consumer="sglang").verdict == "applied"
    return {name.split(".")[-2] for name in left_out}


def test_the_table_calls_proved_exactly_the_model_types_that_run_here():
    specs = [spec_of(config) for config in tiny_models.CONFIGS.values()]
    assert {spec.family for spec in specs} == FAMILIES.keys()
    proved = {spec.family for spec in specs if spec.family in KNOWN_MODELS and sglang_model(spec).takes_lora}
    assert proved == {tiny_models.CONFIGS[name]["model_type"] for name in MODELS}


MISSIZED = {"q_proj", "k_proj", "v_proj", "out_proj"}
LEFT_OUT = {
    "qwen3_next": MISSIZED | {"in_proj_qkvz", "in_proj_ba"},
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), MISSIZED | {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"}),
    **dict.fromkeys(("qwen3_5_vl", "qwen3_5_moe_vl"), frozenset({"in_proj_a", "in_proj_b"})),
}


@pytest.mark.sweep("[qwen3_moe]")
@pytest.mark.parametrize("name", MODELS)
def test_the_whole_decoder_gives_pefts_log_probabilities(name, tmp_path):
    base = base_of(name)
    assert assert_export_is_applied(base, base.train(), tmp_path / "out") == LEFT_OUT.get(name, set())


@pytest.mark.sweep
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_experts_alone_give_pefts_log_probabilities(name, tmp_path):
    base = base_of(name)
    assert not assert_export_is_applied(base, base.train(parameters=EXPERTS), tmp_path / "out")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("deepseek_v3", ["kv_b_proj"]),
        ("deepseek_v3", ["q_a_proj"]),
        ("deepseek_v3", ["kv_a_proj_with_mqa"]),
        ("glm4_moe", r".*layers\.0\.mlp\.\w+_proj"),  # no expert, but these names put them on the LoRA path
        ("llama", ["k_proj", "up_proj"]),
        *((name, ["embed_tokens", "lm_head"]) for name in ("llama", "deepseek_v3", "gpt_oss", "qwen3_5_vl")),
    ],
    ids=str,
)
def test_some_modules_alone_give_pefts_log_probabilities(name, modules, tmp_path):
    base = base_of(name)
    assert not assert_export_is_applied(base, base.train(modules), tmp_path / "out")


def test_gpt_oss_with_an_a_each_for_gate_and_up(tmp_path):
    base = base_of("gpt_oss")
    trained = base.train(parameters=EXPERTS)
    pairs, config = lora_bridge.peft_to_megatron(trained.tensors, trained.config, model=base.folder)
    pairs = {key: -value if "up_proj" in key else value for key, value in pairs.items()}  # (-B)(-A) is the same update
    done = lora_bridge.convert(
        lora_bridge.open_adapter(pairs, config, model=base.folder), tmp_path / "out", to="sglang"
    )
    base.assert_same(base.serve(done.next_step), base.from_peft(trained.folder))


OTHER_FIXTURES = {
    "qwen3_moe": [
        *("patterns", "rslora", "bf16", "fp16", "embeddings_with_base", "uneven_layers"),
        *("experts-peft0.18.1-tf5.6.2", "per_expert-peft0.17.1-tf4.57.6", "some_experts-peft0.18.1-tf4.57.6"),
    ],
    "gpt_oss": ["experts-peft0.18.1-tf4.57.6"],
    "qwen3_vl_moe": ["experts-peft0.19.1-tf4.57.6"],
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", OTHER_FIXTURES)
def test_other_fixtures_loaded_into_one_running_server(name, tmp_path):
    base = base_of(name)
    fixtures = [case(f"{name}-{variant}") for variant in OTHER_FIXTURES[name]]
    exports = [export(found, "sglang", tmp_path / str(found)) for found in fixtures]
    folders = [done.path for done, _ in exports]
    largest_rank = max(done.config["r"] for done, _ in exports)
    line = f"{base.line(folders[0])}{base.flags} --max-lora-rank {largest_rank} --lora-target-modules all"
    served = sglang_engine.log_probabilities_of_each(line, folders)
    for found, (done, update), log_probabilities in zip(fixtures, exports, served, strict=True):
        print(found)
        base.assert_same(log_probabilities, base.with_update(update))
        assert lora_bridge.check(done.path, consumer="sglang", model=base.folder).verdict == "applied"


@pytest.mark.parametrize(("module", "fate"), [("q_proj", "refused"), ("kv_a_proj_with_mqa", "dropped")])
def test_latent_attention_without_q_a_proj_is_refused_by_name(module, fate, tmp_path):
    base = base_of("deepseek_v3", q_lora_rank=None)
    trained = base.train([module, "kv_b_proj"])
    folder = trained.copy(tmp_path / "as it is")
    assert lora_bridge.check(folder, consumer="sglang").verdict == base.outcome(folder, trained.update) == fate
    assert assert_export_is_applied(base, trained, tmp_path / "out") == {module}


def test_a_qwen_moe_with_dense_layers_is_refused(tmp_path):
    base = base_of("qwen3_moe", decoder_sparse_step=2)
    trained = base.train(["o_proj"])
    bare = base.serve(base.line(trained.copy(tmp_path)), adapted=False)
    assert not distance(bare, base.with_update({})) < 0.1
    with pytest.raises(lora_bridge.LoraBridgeError, match="dense layers"):
        lora_bridge.convert(trained, to="sglang", model=base.folder)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["lr=1e-4,r=8", "my {best} run", "run\u3000one", "ends in a space "], ids=ascii)
def test_the_printed_line_launches_any_folder(name, cli, tmp_path):
    base, found = base_of("llama"), case("llama-all")
    printed = cli("convert", found, tmp_path / name, "--to", "sglang", "--model", base.folder).out
    base.assert_same(base.serve(printed.partition("next:")[2].strip()), base.with_update(found.update))


def test_the_line_for_an_ordinary_folder(tmp_path):
    base = base_of("llama")
    done = lora_bridge.convert(case("llama-all"), tmp_path / "out", to="sglang", model=base.folder)
    flags = ["--model-path", str(base.folder), "--enable-lora", "--lora-paths", f"adapter={tmp_path}/out"]
    assert shlex.split(done.next_step) == [*sglang_engine.COMMAND, *flags]


@pytest.mark.parametrize("method", ["mxfp4", "fp8"])
def test_experts_on_a_quantised_base_get_a_note(method, tmp_path):
    found = case("gpt_oss-all")
    model = read_json(found.base / "config.json") | {"quantization_config": {"quant_method": method}}
    for folder, exclude, noted in (("all", [], True), ("attention", ["experts"], False)):
        done = lora_bridge.convert(found, tmp_path / folder, to="sglang", model=model, exclude=exclude)
        report = lora_bridge.check(done.path, consumer="sglang", model=model)
        assert [any(method in note for note in notes) for notes in (done.notes, report.notes)] == [noted, noted]


def upload_of(source, flags, **options):
    """The body that `push` would send to a server with these flags."""
    server = SglangServer(SimpleNamespace(url=""), [ListedModel("base")])
    server._flags = msgspec.convert({"enable_lora": True} | flags, _Flags)
    path = server.receipts.path_of("20260101-000000-0000", "") / "sglang"
    export, _ = export_for(server, lora_bridge.open_adapter(source, **options), path, {})
    return uploads.body_of({"config_dict": export.config}, server._as_held(export), ranks=1)


@pytest.mark.sweep("gpt_oss")
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_stacked_experts_in_an_upload_give_pefts_log_probabilities(name, tmp_path):
    base = base_of(name)
    trained = base.train(parameters=EXPERTS)
    done, _ = export(trained, "sglang", tmp_path / "out")
    found = sglang_engine.log_probabilities_of_upload(done.next_step + base.flags, upload_of(done.path, {}))
    assert (found - base.serve(done.next_step)).abs().max() < 1e-6
    assert (found - base.serve(done.next_step, adapted=False)).abs().max() > 0.01


def test_an_upload_to_a_server_with_shared_outer_factors(tmp_path):
    run, base = FIXTURES / "bridge/shared_outer", base_of("qwen3_moe").folder
    line = lora_bridge.convert(run, tmp_path / "out", to="sglang", model=base).next_step
    flags = "--max-lora-rank 8 --lora-target-modules all --experts-shared-outer-loras"
    body = upload_of(run, {"experts_shared_outer_loras": True}, model=base)
    found = sglang_engine.log_probabilities_of_upload(f"{line.partition('--lora-paths')[0]} {flags}", body)
    assert (found - sglang_engine.log_probabilities(line)).abs().max() < 1e-2
    assert (found - sglang_engine.log_probabilities(line, adapted=False)).abs().max() > 0.1
