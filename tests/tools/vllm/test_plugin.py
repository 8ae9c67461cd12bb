"""A real `vllm serve` with our plug-in, installed from our wheel, which holds a tiny Qwen3-MoE."""

import json
import os
import pickle
import re
import shlex
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save, save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.tools.vllm import uploads
from tests.judges import launching, vllm_server
from tests.judges.vllm_bases import PROMPT, Base, base_of
from tests.snippets import start_line
from tests.support import FIXTURES, ROOT, WEIGHTS

pytestmark = pytest.mark.suite("vllm-push")

KEY, TOLERANCE = "a-key-for-this-test", 1e-4
SHARED, PER_EXPERT = FIXTURES / "bridge/shared_tp2_ep2", FIXTURES / "runs/verl_tp2_ep2"
TARGETS = {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MANIFEST = {"source": "0" * 16, "version": "20260101-000000-0000", "rank": 2, "alpha": 2}
V_PROJ = "base_model.model.model.layers.0.self_attn.v_proj"


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """The environment of a server that finds the wheel's files before the checkout's."""
    folder, uv = tmp_path_factory.mktemp("wheel"), ROOT / ".venv/uv/bin/uv"
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    install = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", folder / "site"]
    subprocess.run([uv, *install, *folder.glob("*.whl")], check=True)
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": f"{folder / 'site'}:{ROOT}", "VLLM_PLUGINS": "lora_bridge"}


def line_for(base, flags):
    return f"vllm serve {shlex.quote(str(base.checkpoint))} --enable-lora {flags}"


@pytest.fixture(scope="module")
def server(with_plugin):
    """It is started by both of the manual's lines."""
    values = {"BASE": base_of("qwen3_moe").checkpoint, "RUN": SHARED}
    variables, for_pushes = start_line("pushing.md", "vllm serve", **values)
    others, with_a_run = start_line("serving.md", "vllm serve", **values)
    assert with_a_run.startswith(for_pushes) and others.items() <= variables.items()
    line = f"vllm serve{with_a_run.replace('policy=', 'shared=')} verl={PER_EXPERT}/run --max-lora-rank 16"
    line += f" --api-key {KEY} --block-size 16 --enable-prompt-tokens-details"
    with (
        vllm_server.serve(line, **with_plugin | variables) as running,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("LORA_BRIDGE_API_KEY", KEY)
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running


def from_megatrons(server, name, run):
    saved = load_file(run / "logits.safetensors")
    expected = saved["logits"][0, :-1].log_softmax(-1)
    error = float((server.score(PROMPT, name).logprobs - expected).abs().max())
    print(f"{name}: {error:.1e} from Megatron")
    return error


def paths(server):
    return {model["id"]: model["root"] for model in server.http.get("/v1/models").json()["data"] if model["parent"]}


def test_raw_runs_in_lora_modules_give_megatrons_log_probabilities(server):
    """The server holds one at a time, so the first has been evicted."""
    assert max(from_megatrons(server, "shared", SHARED), from_megatrons(server, "verl", PER_EXPERT)) < TOLERANCE
    assert from_megatrons(server, str(base_of("qwen3_moe").checkpoint), SHARED) > 0.1


def test_a_push_from_a_process_that_writes_no_file(server):
    command = [sys.executable, "-m", "tests.no_files", SHARED, base_of("qwen3_moe").checkpoint, server.url, "pushed"]
    version = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    assert f"/{version}/" in paths(server)["pushed"]
    assert from_megatrons(server, "pushed", SHARED) < TOLERANCE


def test_pushes_under_one_name_fail_no_request_and_leave_nothing_in_the_prefix_cache(server, tmp_path):
    model, long_prompt = base_of("qwen3_moe").adapt(tmp_path, **TARGETS), [*PROMPT, *PROMPT[:6]]
    lora_bridge.push(model, server.url, name="policy", same_base=True)
    earlier = server.generate(long_prompt, "policy")[0]
    with torch.no_grad():
        for parameter in (factor for key, factor in model.named_parameters() if "lora_B" in key):
            parameter.copy_(parameter.roll(1, 0))
    request = {"model": "policy", "prompt": PROMPT[:2], "max_tokens": 6, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=request) as accepted, ThreadPoolExecutor() as clients:
        lines = accepted.raise_for_status().iter_lines()
        next(lines)
        in_flight = clients.submit(list, lines)
        pushing = clients.submit(
            lambda: [lora_bridge.push(model, server.url, name="policy", same_base=True) for _ in "abcd"]
        )
        while not pushing.done():
            assert "policy" in paths(server)
        assert "data: [DONE]" in in_flight.result() and pushing.result()
    (fresh, cached_before), (again, cached) = (server.generate(long_prompt, "policy") for _ in range(2))
    assert (cached_before, cached) == (0, 16)
    assert max(fresh.distance(model), again.distance(model)) < TOLERANCE < 0.1 < earlier.distance(model)


@pytest.mark.sweep("0-no update")
@pytest.mark.parametrize(("times", "words"), [(0, "no update for"), (1.001, "another update for"), (1, None)])
def test_reading_back_names_one_expert_of_one_layer(times, words, server, tmp_path):
    base = base_of("qwen3_moe")
    base.adapt(tmp_path / "source", **TARGETS)
    folder = lora_bridge.convert(tmp_path / "source", tmp_path / "served", to="vllm").path
    tensors = load_file(folder / WEIGHTS)
    tensors["base_model.model.model.layers.1.mlp.experts.2.up_proj.lora_B.weight"] *= times
    save_file(tensors, folder / WEIGHTS)
    server.http.post(
        "/v1/load_lora_adapter", json={"lora_name": f"x{times}", "lora_path": str(folder)}
    ).raise_for_status()
    found = lora_bridge.verify(tmp_path / "source", server.url, name=f"x{times}", against="peft")
    read_back = [finding.problem for finding in found.findings if "workers" in finding.problem]
    assert read_back == ([f"the workers hold {words} model.layers.1.mlp.experts (expert 2)"] if words else [])
    assert found.ok == (words is None)


@pytest.mark.slow
def test_plain_verify_needs_no_folder(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = lora_bridge.verify(SHARED, server.url, name="shared", model=base_of("qwen3_moe").checkpoint)
    assert (found.verdict, len(found.applied)) == ("applied", 3) and not any(tmp_path.iterdir())


def test_a_run_of_trl_keeps_the_server_at_its_latest_step(server, tmp_path):
    base = shutil.copytree(base_of("qwen3_moe").checkpoint, tmp_path / "base")
    words = ["<unk>", "<end>", "the", "sampler", "has", "latest", "step"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(base)
    command = [os.environ["TRAINING_PYTHON"], ROOT / "examples/push_from_trl.py", base, server.url, tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    k3s = dict(re.findall(r"step (\d): K3 between the servers and the trainer is (\S+)", done.stderr))
    print(k3s)
    assert list(k3s) == ["0", "2", "4"] and max(map(float, k3s.values())) < 1e-8
    found = lora_bridge.verify(tmp_path / "run", server.url, name="policy", against="peft")
    assert found.verdict == "applied" and found.version.startswith("step-4-")


def body(tensors=None, **manifest):
    pair = {f"{V_PROJ}.lora_A.weight": torch.ones(2, 24), f"{V_PROJ}.lora_B.weight": torch.ones(16, 2)}
    kept = {key: value for key, value in (pair | (tensors or {})).items() if value is not None}
    return save(kept, {"lora_bridge_upload": json.dumps(MANIFEST | manifest)})


def status_of_a_body_that_stops(server, stated, sent):
    """None if the client gives up before any answer."""
    head = f"POST {uploads.LOAD}?name=verl HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection((launching.HOST, httpx.URL(server.url).port), timeout=2) as connection:
        connection.sendall(f"{head}Content-Length: {stated}\r\n\r\n".encode() + sent)
        try:
            return int(connection.recv(64).split()[1])
        except TimeoutError:
            return None


def test_bad_requests_change_nothing(server):
    def answer(content, name="verl"):
        response = server.http.post(uploads.LOAD, params={"name": name}, content=content)
        return f"{response.status_code} {response.text}"

    before, b = paths(server), f"{V_PROJ}.lora_B.weight"
    for route in (uploads.LOAD, uploads.READ_BACK):
        assert httpx.post(f"{server.url}{route}?name=verl", content=body(), trust_env=False).status_code == 401
    assert status_of_a_body_that_stops(server, 2**40, b"") == 413
    assert status_of_a_body_that_stops(server, len(body()), body()[:-8]) is None
    for content, words in (
        (body()[:-8], "truncated"),
        (body()[:20], "truncated"),
        (b"", "truncated"),
        (iter([body()]), "Content-Length"),
        (pickle.dumps({"a": torch.ones(2)}), "no safetensors"),
        (save({b: torch.ones(16, 2)}), "lora_bridge_upload"),
        (body(version="../../etc"), "$.version"),
        (body(rank=17), "--max-lora-rank"),
        (body(copies={"one": "another"}), "copies"),
        (body(saved_modules=["score"]), "nothing else"),
        (body({b: torch.ones(15, 2)}), "this model needs [16, 2]"),
        (body({b: torch.ones(16, 2, dtype=torch.int32)}), "int32"),
        (body({b: torch.full((16, 2), torch.nan)}), "v_proj"),
        (body({b: None}), "lacks"),
        (body({b.replace("layers.0", "layers.9"): torch.ones(16, 2)}), "no factor"),
    ):
        said = answer(content)
        assert said.startswith("400") and words in said, said
    assert "calls its base" in answer(body(), str(base_of("qwen3_moe").checkpoint))
    assert paths(server) == before and from_megatrons(server, "verl", PER_EXPERT) < TOLERANCE
    assert answer(body(), "good").startswith("200")


def test_what_no_worker_has_a_slot_for_is_refused(server, tmp_path):
    base_of("qwen3_moe").adapt(tmp_path, target_modules=["v_proj", "lm_head"])
    head = {"base_model.model.lm_head.lora_A.weight": torch.ones(2, 24)}
    head["base_model.model.lm_head.lora_B.weight"] = torch.ones(64, 2)
    answer = server.http.post(uploads.LOAD, params={"name": "head"}, content=body(head))
    assert "no worker has a slot for lm_head" in answer.text and "head" not in paths(server)
    with pytest.raises(LoraBridgeError, match="--max-lora-rank 32"):
        lora_bridge.push(tmp_path, server.url, name="head", exclude=["lm_head"], rank=17)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--enable-expert-parallel"])
def test_two_workers(flags, with_plugin):
    flags = f"--tensor-parallel-size 2 {flags} --lora-modules shared={SHARED}"
    base = base_of("qwen3_moe")
    with vllm_server.serve(line_for(base, flags), VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", **with_plugin) as server:
        lora_bridge.push(PER_EXPERT / "run", server.url, name="verl", model=base.checkpoint)
        assert max(from_megatrons(server, "shared", SHARED), from_megatrons(server, "verl", PER_EXPERT)) < TOLERANCE


@pytest.mark.slow
def test_two_hundred_uploads_leave_the_memory_flat(with_plugin, tmp_path):
    base = Base("qwen3", intermediate_size=8192)
    model = base.adapt(tmp_path, r=16, target_modules=["down_proj", "up_proj", "gate_proj"])
    size = (tmp_path / WEIGHTS).stat().st_size
    with vllm_server.serve(line_for(base, ""), VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", **with_plugin) as server:
        (api,) = (child for child in psutil.Process().children() if str(base.checkpoint) in child.cmdline())
        memory = []
        for step in range(220):
            lora_bridge.push(model, server.url, name="policy" if step % 2 else "policy-{version}", same_base=True)
            memory.append(sum(process.memory_info().rss for process in (api, *api.children(recursive=True))))
        print(f"{size:,} bytes each, and {memory[-1] - memory[19]:,} more after 200")
        assert len(paths(server)) == 5 and memory[-1] - memory[19] < 20 * size


def test_without_runtime_updates_there_is_no_route():
    from fastapi import FastAPI

    from lora_bridge.vllm_plugin.endpoints import Endpoints

    for allowed, routes in (("0", 0), ("1", 3)):
        app = FastAPI()
        app.state.args = type("Arguments", (), {"enable_lora": True, "lora_modules": None})()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", allowed)
            Endpoints().attach_router(app)
        assert sum(route.path.startswith("/v1/") for route in app.routes) == routes


def test_it_imports_nothing_unless_it_is_named_and_ends_a_release_that_it_does_not_fit(with_plugin):
    program = (
        "import sys, types; sys.modules['vllm'] = types.SimpleNamespace(__version__='0.25.1');"
        "import lora_bridge_vllm; lora_bridge_vllm.extend_workers();"
        "print(lora_bridge_vllm.__file__, 'lora_bridge' in sys.modules)"
    )
    unnamed, named = (
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | with_plugin | more, capture_output=True, text=True
        )
        for more in ({"VLLM_PLUGINS": "another"}, {})
    )
    assert unnamed.stdout.endswith("/site/lora_bridge_vllm.py False\n")
    assert named.returncode == 1 and named.stderr.startswith(
        "The lora_bridge plug-in fits vLLM 0.36, and this is 0.25.1"
    )
