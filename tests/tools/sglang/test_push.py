"""`push` and `verify` against one real SGLang server on loopback, which holds a tiny Qwen3-MoE."""

import base64
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.tools.sglang.client import SglangServer
from tests.judges import peft_loader, sglang_server, tiny_models
from tests.judges.sglang_models import base_of
from tests.snippets import start_line
from tests.support import FIXTURES, ROOT, edit_json

pytestmark = pytest.mark.suite("sglang")

KEY, PROMPT = "a-key-for-this-test", tiny_models.TOKENS[0]
TOLERANCE = 1e-2  # its kernel for the experts' LoRA rounds to half precision


@pytest.fixture(scope="module")
def http():
    """The manual's line, with limits that the tests can run into."""
    _, flags = start_line("pushing.md", "python -m sglang.launch_server", BASE=base_of("qwen3_moe").folder, KEY=KEY)
    with (
        sglang_server.serve(
            f"{flags} --max-lora-rank 4 --lora-target-modules qkv_proj o_proj gate_proj down_proj"
        ) as url,
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120, trust_env=False) as client,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SGLANG_ADMIN_API_KEY", KEY)
        yield client


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Two that real PEFT saved."""
    base, folders = base_of("qwen3_moe"), []
    for parameters in (["experts.gate_up_proj", "experts.down_proj"], None):
        folders.append(base.train(["o_proj"], parameters).copy(tmp_path_factory.mktemp("adapter")))
        edit_json(folders[-1] / "adapter_config.json", base_model_name_or_path=str(base.folder))
    return folders


def generate(http, name):
    request = {"input_ids": PROMPT, "lora_path": name, "return_logprob": True, "top_logprobs_num": 64}
    return http.post("/generate", json=request | {"sampling_params": {"max_new_tokens": 1, "temperature": 0}})


def scores_in(answer):
    (table,) = answer.raise_for_status().json()["meta_info"]["output_top_logprobs"]
    return torch.tensor([score for score, *_ in sorted(table, key=lambda entry: entry[1])])


def distance(answer, folder):
    """From PEFT's scores for the next token."""
    scores = scores_in(answer)
    model = peft_loader.load(base_of("qwen3_moe").model, folder, strict=False)
    return float((scores - tiny_models.logits(model)[0, -1].log_softmax(-1)).abs().max())


@pytest.mark.sweep("True")
@pytest.mark.parametrize("uploads", [False, True])
def test_two_pushes_under_one_name_and_a_prompt_that_was_cached_between(uploads, http, adapters, tmp_path):
    for folder, other in (adapters, adapters[::-1]):
        lora_bridge.push(folder, str(http.base_url), name="policy", through=None if uploads else tmp_path)
        answers = [generate(http, "policy") for _ in range(2)]
        print([f"{distance(one, folder):.1e}, other {distance(one, other):.1e}" for one in answers])
        assert [one.json()["meta_info"]["cached_tokens"] for one in answers] == [0, len(PROMPT) - 1]
        assert all(distance(one, folder) < TOLERANCE < 0.1 < distance(one, other) for one in answers)


def test_a_push_from_a_process_that_writes_no_file_gives_megatrons_log_probabilities(http):
    run = FIXTURES / "bridge/shared_tp2_ep2"
    command = [sys.executable, "-m", "tests.no_files", run, base_of("qwen3_moe").folder, str(http.base_url), "run"]
    subprocess.run(command, cwd=ROOT, check=True)
    expected = load_file(run / "logits.safetensors")["logits"][0, -1].log_softmax(-1)
    error, effect = (float((scores_in(generate(http, name)) - expected).abs().max()) for name in ("run", None))
    print(f"error {error:.1e}, effect {effect:.1e}")
    assert error < TOLERANCE < 0.1 < effect


@pytest.mark.sweep
@pytest.mark.parametrize("uploads", [False, True])
def test_verify(uploads, http, adapters, tmp_path):
    url, (folder, other) = str(http.base_url), adapters
    lora_bridge.push(folder, url, through=None if uploads else tmp_path)
    found = lora_bridge.verify(folder, url, **{} if uploads else {"against": "peft", "through": tmp_path})
    print(found)
    assert (found.verdict, found.applied) == ("applied", ("self_attn.o_proj", "mlp.experts"))
    assert lora_bridge.verify(other, url, against="peft").verdict == "different"
    assert not any(model["id"].startswith("lora-bridge") for model in http.get("/v1/models").json()["data"])


def test_a_push_while_requests_keep_coming(http, adapters, tmp_path):
    """Each request for a name that has just been unloaded makes SGLang load the old folder again."""
    old, new = adapters
    lora_bridge.push(old, str(http.base_url), name="busy", through=tmp_path)
    started, pushed = threading.Event(), threading.Event()

    def ask(pause):
        while not pushed.wait(pause):
            generate(http, "busy").raise_for_status()
            started.set()

    with ThreadPoolExecutor() as clients:
        asking = [clients.submit(ask, pause) for pause in (0.01, 0.1, 0.2)]
        try:
            assert started.wait(120)
            lora_bridge.push(new, str(http.base_url), name="busy", through=tmp_path)
        finally:
            pushed.set()
    assert [client.exception() for client in asking] == [None] * 3
    assert distance(generate(http, "busy"), new) < TOLERANCE


@pytest.mark.parametrize("old_from", ["folder", "tensors"])
def test_after_a_push_that_fails_the_old_adapter_still_serves(old_from, http, adapters, tmp_path, monkeypatch):
    (new, old), url, options = adapters, str(http.base_url), {"name": old_from, "through": tmp_path}
    if old_from == "folder":
        version = lora_bridge.push(old, url, **options).version
    else:
        export, version = lora_bridge.convert(old, to="sglang"), "__tensor__"
        payload = base64.b64encode(pickle.dumps(export.tensors)).decode()
        request = {"lora_name": old_from, "config_dict": export.config, "serialized_named_tensors": [payload]}
        http.post("/load_lora_adapter_from_tensors", json=request).raise_for_status()

    def refusal(source, **more):
        with pytest.raises(LoraBridgeError) as raised:
            lora_bridge.push(source, url, **options | more)
        assert f"is still {version}" in str(raised.value)
        return str(raised.value)

    assert "--max-lora-rank 5" in refusal(new, rank=5)
    assert "no LoRA for lm_head" in refusal(base_of("qwen3_moe").train(["lm_head"]), model=base_of("qwen3_moe").folder)
    with monkeypatch.context() as patch:
        patch.delenv("SGLANG_ADMIN_API_KEY")
        assert "set SGLANG_ADMIN_API_KEY" in refusal(new)
    load = SglangServer._load  # as if it ran elsewhere, where new folders do not appear
    monkeypatch.setattr(
        SglangServer,
        "_load",
        lambda self, name, path, like: load(self, name, path + "-x" * (version not in path), like),
    )
    assert "cannot see the folder" in refusal(new)
    assert distance(generate(http, old_from), old) < TOLERANCE
