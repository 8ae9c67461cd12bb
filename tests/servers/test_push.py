"""`push` against imitations of the servers. The real ones are in tests/tools/vllm and tests/tools/sglang."""

import itertools
import json
import threading
import time
from pathlib import Path

import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.servers.connection import Connection
from lora_bridge.servers.versions import Claims
from tests.judges import peft_loader, tiny_models
from tests.judges.launching import free_port
from tests.judges.peft_training import train
from tests.mock_servers import MockSglang, MockVllm
from tests.support import case

PROMPT = tiny_models.TOKENS[0]


def assert_serves(server, folder, name="adapter"):
    logits = tiny_models.logits(peft_loader.load(server.model, folder))[0, :-1]
    expected = logits.log_softmax(-1)[range(len(logits)), PROMPT[1:]]
    torch.testing.assert_close(torch.tensor(server.score(PROMPT, name)), expected, atol=1e-4, rtol=0)


def versions(shared):
    return {path.name for path in shared.iterdir()}


def load_route(server):
    return "/v1/load_lora_adapter" if server.owner == "vllm" else "/load_lora_adapter"


def refusal(*arguments, **keywords):
    with pytest.raises(LoraBridgeError) as raised:
        lora_bridge.push(*arguments, **keywords)
    return str(raised.value)


def test_a_trained_tower_is_not_pushed_to_a_vllm_that_may_drop_it(tmp_path, shared):
    run = train(tiny_models.CONFIGS["qwen3_5_vl"], tmp_path, target_modules=["q_proj", "qkv"])
    with MockVllm(run.base) as vllm:
        assert "--enable-tower-connector-lora" in refusal(run.adapter, vllm.url, through=shared)
        assert "adapter" not in vllm.folders


def test_each_server_gets_its_own_format_and_says_its_version(vllm, sglang, save, shared, cli):
    done = cli("push", save("run/checkpoint-40").parent, f"{vllm.url}/v1/", sglang.url, vllm.url, "--through", shared)
    (version,) = versions(shared)
    assert done.status == 0 and version.startswith("step-40-")
    assert done.out.splitlines() == [f"{server.url}: adapter is now {version}" for server in (vllm, sglang)]
    for server in (vllm, sglang):
        assert lora_bridge.open_adapter(server.folders["adapter"]).format == server.owner
        assert_serves(server, shared.with_name("run") / "checkpoint-40")


def test_a_peft_model_and_shards_with_no_folder_given(server, save, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first, second = save("first"), save("second", times=2)
    name = "../my 'policy' $(x)/é"
    lora_bridge.push(peft_loader.load(server.base, first), server.url, name=name, model=server.base)
    assert_serves(server, first, name)
    lora_bridge.push(lora_bridge.convert(second, tmp_path / "shards", to="megatron", ep=2).path, server.url, name=name)
    assert_serves(server, second, name)
    if server.owner == "vllm":  # SGLang takes an upload
        assert Path(server.folders[name]).parents[1] == tmp_path / "cache" / "lora_bridge" / "pushed"


def test_a_version_is_cleared_once_no_server_needs_it(vllm, sglang, save, shared):
    (shared / "someone else's").mkdir(parents=True)
    folder = save()

    def push(*servers, **keywords):
        return lora_bridge.push(folder, [server.url for server in servers], through=shared, **keywords).version

    both, other_name = push(vllm, sglang), push(vllm, name="other")
    _, previous, latest = (push(vllm) for _ in range(3))
    assert versions(shared) == {"someone else's", both, other_name, previous, latest}
    last_two = {push(sglang), push(sglang)}
    assert versions(shared) == {"someone else's", other_name, previous, latest, *last_two}


def test_a_version_that_the_user_has_loaded_under_another_name_stays(vllm, save, shared):
    first = lora_bridge.push(save(), vllm.url, through=shared).version
    vllm.hold("best so far", vllm.folders["adapter"])
    later = {lora_bridge.push(save(), vllm.url, through=shared).version for _ in range(2)}
    assert versions(shared) == {first, *later}


def test_one_server_that_fails_does_not_stop_the_others(vllm, sglang, save, shared, cli):
    old = lora_bridge.push(save(), sglang.url, through=shared).version
    sglang.max_rank, down = 2, f"http://127.0.0.1:{free_port()}"
    done = cli("push", save(), down, sglang.url, vllm.url, "--through", shared, "--json")
    result = json.loads(done.out)
    assert (done.status, result["ok"]) == (1, False)
    states = [(server["url"], server["ok"], server["version"]) for server in result["servers"]]
    assert states == [(down, False, None), (sglang.url, False, old), (vllm.url, True, result["version"])]
    assert "Is the server up" in done.err and "--max-lora-rank 3" in done.err


@pytest.mark.stress
@pytest.mark.parametrize("fault", ["rank", "folder", "NaN"])
def test_after_a_failed_push_the_old_adapter_still_serves(fault, server, save, shared, cli):
    old = lora_bridge.push(save("old"), server.url, through=shared).version
    new, flags = save("new", times=torch.nan if fault == "NaN" else 2), ["--rank", 32] if fault == "rank" else []
    server.sees = shared / old if fault == "folder" else shared
    done = cli("push", new, server.url, "--through", shared, "--name", "adapter", *flags)
    assert (done.status, done.out) == (1, f"{server.url}: adapter is still {old}\n")
    assert {"rank": "--max-lora-rank 32", "folder": "pass --through", "NaN": "NaN"}[fault] in done.err
    assert_serves(server, shared.with_name("old"))
    assert versions(shared) == {old}


def test_an_adapter_that_sglang_could_not_load_back_is_not_unloaded_for_a_bad_one(sglang, save, shared):
    sglang.hold("adapter", lora_bridge.convert(save("old"), shared.with_name("tensors"), to="sglang").path)
    sglang.folders["adapter"], sglang.sees = "__tensor__", shared / "nothing"
    assert "adapter is still __tensor__" in refusal(save(times=2), sglang.url, through=shared, name="adapter")
    assert_serves(sglang, shared.with_name("old"))
    sglang.sees = shared
    lora_bridge.push(save(times=2), sglang.url, through=shared, name="adapter")
    assert list(sglang.folders) == ["adapter"]
    assert_serves(sglang, shared.with_name("adapter"))


def test_requests_that_keep_bringing_sglangs_old_adapter_back(sglang, save, shared):
    old = lora_bridge.push(save(), sglang.url, through=shared).version
    folder = sglang.folders["adapter"]
    sglang.before["/load_lora_adapter"] = lambda body: sglang.folders.update(adapter=folder)
    text = refusal(save(), sglang.url, through=shared)
    assert "hold them for a moment" in text and f"still {old}" in text


def test_it_says_so_if_the_old_adapter_did_not_come_back(server, save, shared):
    lora_bridge.push(save(), server.url, through=shared)
    server.before[load_route(server)] = lambda body: body and (500, "out of memory")
    assert "Do not sample" in refusal(save(), server.url, through=shared)


def test_a_server_that_says_yes_and_loads_nothing(server, save, shared):
    lora_bridge.push(save(), server.url, through=shared, name="other")
    server.before[load_route(server)] = lambda body: (200, {"success": True})
    assert "does not list it" in refusal(save(), server.url, through=shared)


def test_a_server_that_does_not_answer(vllm, save, shared, cli):
    released = threading.Event()
    vllm.before["/v1/models"] = lambda body: released.wait() and (503, "")
    done = cli("push", save(), vllm.url, "--through", shared, "--timeout", 0.1)
    released.set()
    assert done.status == 1 and "within 0.1 s" in done.err and "larger --timeout" in done.err


def test_a_load_that_is_not_answered_keeps_its_folder(server, save, shared, monkeypatch):
    lora_bridge.push(save(), server.url, through=shared, name="other")
    released, post = threading.Event(), Connection.post
    server.before[load_route(server)] = lambda body: body and released.wait() and (503, "")
    # Only the load has little time, so that a busy machine cannot fail the requests before it.
    monkeypatch.setattr(
        Connection, "post", lambda self, *args, **kwargs: post(Connection(self.url, 0.1), *args, **kwargs)
    )
    text = refusal(save(), server.url, through=shared)
    released.set()
    assert "may yet load" in text and len(list(shared.glob("*/*/adapter_config.json"))) == 2


def test_an_answer_that_trickles_without_end(vllm, save, shared):
    vllm.before["/v1/models"] = lambda body: (200, (time.sleep(0.01) or b" " for _ in itertools.count()))
    assert "within 0.2 s" in refusal(save(), vllm.url, through=shared, timeout=0.2)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((200, {"data": [{"id": "gpt", "owned_by": "a-gateway"}]}), "neither vLLM nor SGLang"),
        ((200, {"data": []}), "did not answer as vLLM or SGLang would"),
        ((200, b"<html>\xff"), "did not answer as vLLM or SGLang would"),
        ((502, b"\x1b[2J" + b"bad gateway " * 9999), "answered 502: \\x1b[2Jbad gateway"),
    ],
    ids=["another owner", "no model", "a page", "an error"],
)
def test_a_server_of_an_unknown_kind(answer, said, vllm, save, shared):
    vllm.before["/v1/models"] = lambda body: answer
    text = refusal(save(), vllm.url, through=shared)
    assert said in text and len(text) < 1200 and not shared.exists()


def test_vllm_without_runtime_updates(vllm, save, shared):
    vllm.before["/v1/load_lora_adapter"] = lambda body: (404, {"detail": "Not Found"})
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1" in refusal(save(), vllm.url, through=shared)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"enable_lora": None}, "--enable-lora --max-lora-rank 3 --lora-target-modules down_proj gate_up_proj o_proj"),
        ({"dp_size": 2}, "--dp-size 1"),
        ({"lora_target_modules": ["q_proj", "o_proj"]}, "no LoRA for down_proj, gate_up_proj"),
        ({"tokenizer_worker_num": 4}, "--tokenizer-worker-num 1"),
    ],
    ids=["no LoRA", "replicas", "targets", "workers"],
)
def test_sglang_without_a_flag(flags, advice, sglang, save, shared):
    sglang.flags = flags
    assert advice in refusal(save(), sglang.url, through=shared)
    assert not any("lora" in route for route, _ in sglang.requests)


def test_sglang_that_may_fuse_the_shared_expert(shared):
    found = case("qwen2_moe-all")
    options = {"through": shared, "model": found.base, "exclude": ["shared_expert_gate"], "same_base": True}
    with MockSglang(found.base) as server:
        assert "--disable-shared-experts-fusion" in refusal(found, server.url, **options)
        server.flags = {"disable_shared_experts_fusion": True}
        assert lora_bridge.push(found, server.url, **options).servers[0].ok


def test_another_base(server, save, shared, cli):
    def push(*flags):
        return cli("push", save(), server.url, "--through", shared, *flags)

    own, server.base = server.base, str(case("qwen3-all").base)
    assert "whose matrices are not those" in push("--same-base").err
    server.base = "someone/other-model"
    done = push()
    assert done.status == 1 and f"serves someone/other-model, but the adapter is for {own}" in done.err
    assert "pass --same-base" in done.err and not server.folders
    assert push("--same-base").status == 0
    server.base = "someone/Tiny-Qwen"
    assert push().status == 0
    assert "calls its base" in push("--name", server.base).err


def test_keys_are_sent_and_never_printed(server, save, shared, cli, monkeypatch):
    def push():
        done = cli("push", save(), server.url, "--through", shared, "--json")
        assert "secret" not in done.out + done.err
        return done

    server.key, server.admin_key = "secret-one", "secret-two"
    assert "set LORA_BRIDGE_API_KEY" in push().err
    monkeypatch.setenv("LORA_BRIDGE_API_KEY", "secret\none")
    assert "no HTTP header can carry" in push().err
    monkeypatch.setenv("LORA_BRIDGE_API_KEY", "secret-one\n")
    if server.owner == "sglang":
        assert "--admin-api-key, and set SGLANG_ADMIN_API_KEY" in push().err
        monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "secret-two")
    assert push().status == 0
    server.before["/v1/models"] = lambda body: (500, {"error": "bad header: Bearer secret-one"})
    assert "Bearer $LORA_BRIDGE_API_KEY" in push().err


def test_nothing_goes_to_a_proxy_or_follows_a_redirect(vllm, base, save, shared, monkeypatch):
    with MockVllm(base) as other:
        for variable in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(variable, other.url)
        for variable in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(variable, raising=False)
        lora_bridge.push(save(), vllm.url, through=shared)
        vllm.before["/v1/models"] = lambda body: (307, b"", ("Location", f"{other.url}/v1/models"))
        assert "answered 307" in refusal(save(), vllm.url, through=shared)
    assert other.requests == []


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:1", "http://", "http://me:secret@127.0.0.1:1", "http://127.0.0.1:1?key=secret", "http://[", 5, []],
)
def test_a_bad_url(url, save):
    text = refusal(save(), url)
    assert "Give" in text and "secret" not in text


@pytest.mark.parametrize("option", [{"name": ""}, {"name": "a\nb"}, {"timeout": 0}, {"timeout": float("nan")}], ids=str)
def test_a_bad_option(option, vllm, save):
    assert "must be" in refusal(save(), vllm.url, **option)
    assert vllm.requests == []


def test_a_folder_that_cannot_be_written_or_is_in_use(vllm, save, shared):
    shared.write_text("a file")
    assert "Check the path" in refusal(save(), vllm.url, through=shared)
    shared.unlink()
    with Claims(shared, vllm.url, "adapter").locked():
        assert "another push" in refusal(save(), vllm.url, through=shared)
    assert versions(shared) == set()
