"""`push`, `verify` and weight transfer against one real `vllm serve` on loopback, which holds a tiny Mixtral."""

import json
import shlex

import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from lora_bridge.tools.vllm.client import VllmServer
from tests.judges import launching, peft_loader, tiny_models, vllm_server
from tests.judges.vllm_bases import PROMPT, Base, base_of
from tests.snippets import examples, furnish, run_example
from tests.support import case, edit_json

# isort: split
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

pytestmark = pytest.mark.suite("vllm-push")

KEY = "a-key-for-this-test"
TARGETS = {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def server():
    line = f"vllm serve {shlex.quote(str(base_of('mixtral').checkpoint))} --enable-lora --max-lora-rank 8"
    line += f" --api-key {KEY} --block-size 16"
    line += """ --weight-transfer-config '{"backend": "nccl"}'"""
    with (
        vllm_server.serve(line, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", VLLM_SERVER_DEV_MODE="1") as running,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("LORA_BRIDGE_API_KEY", KEY)
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """PEFT's folders before and after one small step of AdamW, each with its model."""
    run, base = tmp_path_factory.mktemp("run"), base_of("mixtral")
    model = base.adapt(run / "checkpoint-1", **TARGETS)
    optimizer, ids = torch.optim.AdamW(model.parameters(), lr=1e-4), torch.tensor(tiny_models.TOKENS)
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    model.save_pretrained(run / "checkpoint-2")
    edit_json(run / "checkpoint-2" / "adapter_config.json", base_model_name_or_path=str(base.checkpoint))
    return [(folder, peft_loader.load(base.model, folder, strict=False)) for folder in sorted(run.iterdir())]


def adapters(server):
    return {model["id"] for model in server.http.get("/v1/models").json()["data"] if model["parent"]}


@pytest.mark.slow
def test_verify_passes_the_right_step_and_fails_a_stale_one_and_another_scale(server, steps, tmp_path, cli):
    (old, _), (new, _) = steps
    assert cli("push", new.parent, server.url, "--through", tmp_path).out.split()[-1].startswith("step-2-")

    def verify(folder, *flags):
        done = cli("verify", folder, server.url, "--against", "peft", "--json", *flags)
        return done.status, json.loads(done.out)["verdict"]

    assert verify(new) == (0, "applied")
    assert verify(old) == (1, "different")
    assert verify(new, "--source-alpha", 5.05) == (1, "different")


@pytest.mark.slow
def test_verify_names_the_experts_that_vllm_drops_from_pefts_own_file(server, steps, tmp_path):
    """transformers 5 calls their parent mlp, and vLLM calls it block_sparse_moe."""
    raw, _ = steps[0]
    server.http.post("/v1/load_lora_adapter", json={"lora_name": "raw", "lora_path": str(raw)}).raise_for_status()
    before = adapters(server)
    result = lora_bridge.verify(raw, server.url, name="raw", through=tmp_path / "shared")
    print(result)
    assert (result.verdict, result.applied, result.dropped) == ("dropped", ("self_attn.v_proj",), ("mlp.experts",))
    assert adapters(server) == before and not any((tmp_path / "shared").iterdir())


def test_after_a_push_that_fails_the_old_adapter_still_serves(server, steps, tmp_path, monkeypatch):
    (folder, model), options = steps[0], {"name": "kept", "through": tmp_path / "shared"}
    version = lora_bridge.push(folder, server.url, **options).version

    def refusal(source, **more):
        with pytest.raises(LoraBridgeError) as raised:
            lora_bridge.push(source, server.url, **options | more)
        assert f"kept is still {version}" in str(raised.value)
        return str(raised.value)

    assert "--max-lora-rank 16" in refusal(folder, rank=9)
    assert "whose matrices are not" in refusal(case("qwen3_moe-all"), model=case("qwen3_moe-all").base)
    base_of("mixtral").adapt(tmp_path / "head", target_modules=["lm_head"])
    assert "--enable-lora-embedding-modules" in refusal(tmp_path / "head")

    # As if it ran elsewhere: it is given a path that it lacks, and we cannot read its config.
    with monkeypatch.context() as patch:
        load = VllmServer._load
        patch.setattr(
            VllmServer,
            "_load",
            lambda self, name, path, like: load(self, name, path + "-x" * (version not in path), like),
        )
        assert "cannot see" in refusal(folder)
    monkeypatch.setattr(lora_bridge.servers.bases, "_has_other_matrices", lambda *_: False)
    Base("mixtral", head_dim=16).adapt(tmp_path / "wider", target_modules=["v_proj"])
    assert "did not load" in refusal(tmp_path / "wider", same_base=True)

    assert server.score(PROMPT, "kept").distance(model) < TOLERANCE
    assert [path.name for path in options["through"].iterdir()] == [version]


def test_a_wrong_key(server, steps, monkeypatch, cli, tmp_path):
    monkeypatch.setenv("LORA_BRIDGE_API_KEY", "another-key")
    done = cli("push", steps[0][0], server.url, "--through", tmp_path)
    assert done.status == 1 and "refused the key in LORA_BRIDGE_API_KEY" in done.err
    assert "another-key" not in done.err + done.out


def test_merged_weights_go_by_vllms_own_transfer(server, steps):
    """One source serves both rounds. The second has an adapter of zeros, which gives the server its base back."""
    base, (folder, expected) = base_of("mixtral"), steps[0]
    trained = peft_loader.load(base.model, folder, strict=False)
    source = refit.vllm_source(refit.WeightStream(base.checkpoint, trained, lora_enabled=True), device="cpu")
    meeting = NCCLTrainerInitInfo(launching.HOST, launching.free_port(), world_size=2, packed=False, rank=0)
    sender = WeightTransferTrainerFactory.trainer_init(
        meeting, client=HTTPVLLMWeightSyncClient(server.url), source=source
    )
    for model, other in ((expected, base.model), (base.model, expected)):
        server.http.post("/pause").raise_for_status()
        sender.send_weights()
        server.http.post("/resume").raise_for_status()
        scores = server.score(PROMPT, str(base.checkpoint))
        print(f"{scores.distance(model):.1e}, other {scores.distance(other):.1e}")
        assert scores.distance(model) < TOLERANCE < 0.1 < scores.distance(other)
        for name, parameter in trained.named_parameters():
            if "lora_B" in name:
                parameter.detach().zero_()
    sender.shutdown()


def test_the_docstring_of_vllm_source(tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    run_example(examples()["lora_bridge.refit.samplers.vllm_source"])
