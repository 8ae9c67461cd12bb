"""What a push promises, against imitations of the servers: it is whole, it lasts, and it touches only what is ours."""

import json
import random
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.mock_servers import MockSglang, MockVllm
from tests.servers.test_push import assert_serves, load_route, refusal, versions
from tests.support import WEIGHTS, case, edit_json


def test_vllm_never_replaces_in_place(vllm, save, shared):
    for times in (1, 2):
        lora_bridge.push(save(times=times), vllm.url, through=shared)
    assert not any(body.get("load_inplace") for route, body in vllm.requests if body)
    assert_serves(vllm, shared.with_name("adapter"))


def test_a_name_is_not_used_twice_where_the_prefix_cache_goes_by_name(vllm, save, shared):
    vllm.version, options = "0.25.1", {"through": shared, "name": "policy"}
    lora_bridge.push(save(), vllm.url, **options)
    assert 'name="policy-{step}"' in refusal(save(times=2), vllm.url, **options)
    vllm.caches = False
    lora_bridge.push(save(times=2), vllm.url, **options)
    assert_serves(vllm, shared.with_name("adapter"), "policy")


@pytest.mark.stress
def test_each_step_has_a_name_and_the_last_four_stay(server, save, shared):
    server.version, options = "0.25.1", {"through": shared, "name": "policy-{step}"}
    server.hold("policy-best", lora_bridge.convert(save(), shared.with_name("best"), to=server.owner).path)
    for step in range(1, 8):
        done = lora_bridge.push(save(f"run/checkpoint-{step}", times=step / 4).parent, server.url, **options)
    assert done.name == "policy-7" and sorted(server.folders) == [*(f"policy-{n}" for n in (4, 5, 6, 7)), "policy-best"]
    assert_serves(server, shared.with_name("run") / "checkpoint-5", "policy-5")
    assert len(versions(shared)) == 5
    assert lora_bridge.verify(shared.with_name("run"), server.url, **options).verdict == "applied"
    if server.owner == "vllm":  # it has forgotten the name, but its cache has not
        assert "{version}" in refusal(shared.with_name("run") / "checkpoint-1", server.url, **options)


@pytest.mark.parametrize(
    ("release", "key"), [("0.25.1", ".moe.experts.0.up_proj."), ("0.36.0", ".experts.base_layer.")]
)
def test_the_export_is_for_the_servers_release(release, key, tmp_path, shared):
    found = case("gemma4-all")
    source = found.copy(tmp_path / "adapter")
    with pytest.raises(LoraBridgeError, match=r"(?s)Gemma 4.*vllm_version"):
        lora_bridge.convert(source, tmp_path / "out", to="vllm")
    done = lora_bridge.convert(source, tmp_path / "out", to="vllm", vllm_version=release)
    assert any(key in own for own in load_file(done.path / WEIGHTS)) and lora_bridge.diff(source, done.path).same
    verdicts = {lora_bridge.check(done.path, consumer="vllm", vllm_version=own).verdict for own in ("0.25.1", "0.36.0")}
    assert verdicts == ({"unproved", "refused"} if release == "0.25.1" else {"dropped", "applied"})
    if release == "0.25.1":
        with MockVllm(found.base, version=release) as server:
            lora_bridge.push(source, server.url, through=shared)
            assert_serves(server, source)


def test_no_flag_is_printed_that_the_release_lacks(tmp_path):
    source = case("qwen3_moe-embeddings").copy(tmp_path / "source")
    for release, has_flag in (("0.25.1", False), ("0.36.0", True)):
        line = lora_bridge.convert(source, tmp_path / release, to="vllm", vllm_version=release).next_step
        assert ("--enable-lora-embedding-modules" in line) == has_flag


@pytest.mark.stress
def test_the_first_push_shows_each_kind_and_a_later_one_scores_nothing(server, save, shared):
    server.drops = "o_proj"
    assert "would drop self_attn.o_proj" in refusal(save(), server.url, through=shared)
    assert not server.folders and not versions(shared)
    server.drops = "^$"
    lora_bridge.push(save(times=1e-6), server.url, through=shared)
    server.requests.clear()
    lora_bridge.push(save(), server.url, through=shared)
    assert not {"/v1/completions", "/generate"} & {route for route, _ in server.requests}
    server.folders.clear()  # a restart, with other flags
    server.drops = "experts"
    assert "would drop mlp.experts" in refusal(save(), server.url, through=shared)


def test_replicas_behind_one_address(base, save, shared):
    class Balanced(MockVllm):
        replicas, chooser = ({}, {}), random.Random(0)

        def answer(self, *request):
            self.folders = self.chooser.choice(self.replicas)
            return super().answer(*request)

    with Balanced(base) as service:
        said = [refusal(save(), service.url, through=shared) for _ in range(4)]
    assert all("URL of each" in text for text in said)


def test_the_weights_tell_the_base_and_not_its_name(base, save, shared, tmp_path):
    renamed, other = shutil.copytree(base, tmp_path / "renamed"), shutil.copytree(base, tmp_path / "dpo" / base.name)
    weights = load_file(base / "model.safetensors")
    save_file({key: value.bfloat16() for key, value in weights.items()}, renamed / "model.safetensors")
    tuned = {key: value + 1e-4 * ("v_proj" in key) for key, value in weights.items()}
    save_file(tuned, other / "model.safetensors")
    with MockVllm(renamed) as server:
        assert lora_bridge.push(save(), server.url, through=shared).servers[0].ok
    with MockVllm(other) as server:
        assert "serves another base" in refusal(save(), server.url, through=shared)


@pytest.mark.stress
def test_a_type_that_we_know_by_another_name(tmp_path, shared):
    found = case("deepseek_v3-all")
    base = shutil.copytree(found.base, tmp_path / "kimi")
    edit_json(base / "config.json", model_type="kimi_k2")
    with MockSglang(found.base, flags={"disable_shared_experts_fusion": True}) as server:
        server.before["/model_info"] = lambda _: (200, {"model_path": "moonshot/kimi", "model_type": "kimi_k2"})
        server.base = "moonshot/kimi"
        assert lora_bridge.push(found, server.url, model=base, through=shared, same_base=True).servers[0].ok


def test_another_chat_template(base, save, shared, tmp_path):
    served, source = shutil.copytree(base, tmp_path / "served"), save()
    (served / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ one }}"}))
    with MockSglang(served) as server:
        (source / "chat_template.jinja").write_text("{{ one }}\n")
        lora_bridge.push(source, server.url, through=shared)
        (source / "chat_template.jinja").write_text("{{ other }}")
        assert f"--chat-template {source}/chat_template.jinja" in refusal(source, server.url, through=shared)
        lora_bridge.push(source, server.url, through=shared, allow=["other-template"])
        server.flags = {"chat_template": str(source / "chat_template.jinja")}
        assert lora_bridge.push(source, server.url, through=shared).servers[0].ok


def test_with_no_name_only_an_adapter_from_this_source_is_replaced(server, save, shared):
    server.hold("adapter", lora_bridge.convert(save("theirs"), shared.with_name("in use"), to=server.owner).path)
    assert "has another source" in refusal(save("run/checkpoint-1"), server.url, through=shared)
    lora_bridge.push(save("run/checkpoint-1"), server.url, through=shared, name="adapter")
    lora_bridge.push(save("run/checkpoint-2", times=2), server.url, through=shared)
    assert "has another source" in refusal(save("other/checkpoint-3"), server.url, through=shared)
    assert_serves(server, shared.with_name("run") / "checkpoint-2")


def test_one_machine_leaves_anothers_versions(vllm, save, shared, monkeypatch):
    first = lora_bridge.push(save(), vllm.url, through=shared).version
    monkeypatch.setattr(socket, "gethostname", lambda: "another node")
    vllm.folders.clear()
    for _ in range(4):
        lora_bridge.push(save(), vllm.url, through=shared)
    assert first in versions(shared)


def test_lost_answers_leave_no_pile_of_folders(vllm, save, shared):
    lora_bridge.push(save(), vllm.url, through=shared, name="other")
    vllm.before[load_route(vllm)] = lambda body: body and (200, b"", ("Content-Length", "10"))
    for _ in range(8):
        assert "may yet load" in refusal(save(), vllm.url, through=shared)
    assert len(versions(shared)) == 4


def test_an_unload_that_outlasts_the_timeout(sglang, save, shared):
    lora_bridge.push(save(), sglang.url, through=shared)
    sglang.before["/unload_lora_adapter"] = lambda _: time.sleep(1.5)
    lora_bridge.push(save(times=2), sglang.url, through=shared, timeout=1)
    assert_serves(sglang, shared.with_name("adapter"))


@pytest.mark.sweep
@pytest.mark.stress
def test_over_200_pushes_with_a_fault_no_success_is_false_and_no_name_is_empty(server, save, shared):
    chooser, answer, countdown = random.Random(0), server.answer, [-1]
    lost = 200, b"", ("Content-Length", "10")

    def faulty(*request):
        countdown[0] -= 1
        if countdown[0]:
            return answer(*request)
        fault = chooser.choice(["busy", "error", "lost request", "lost answer"])
        if fault == "lost answer":
            answer(*request)
        return {"busy": (503, "busy"), "error": (500, "error")}.get(fault, lost)

    lora_bridge.push(save(), server.url, through=shared)
    server.answer, outcomes = faulty, []
    for step in range(200):
        source, countdown[0] = save(times=1 + step / 100), chooser.randint(1, 14)
        try:
            outcomes.append(lora_bridge.push(source, server.url, through=shared).version)
        except LoraBridgeError:
            outcomes.append(None)
        assert list(server.folders) == ["adapter"] and Path(server.folders["adapter"]).is_dir()
        if outcomes[-1]:
            assert outcomes[-1] in server.folders["adapter"]
            assert_serves(server, source)
    print(f"{outcomes.count(None)} of 200 failed")
    assert 20 < outcomes.count(None) < 180 and len(versions(shared)) <= 4


def test_ctrl_c_between_the_unload_and_the_load_leaves_the_name_an_adapter(vllm, save, shared):
    first = lora_bridge.push(save(), vllm.url, through=shared).version

    def interrupt(body):
        if body and body["lora_name"] == "adapter":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.3)  # for a push that would not wait

    vllm.before["/v1/load_lora_adapter"] = interrupt
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            lora_bridge.push(save(times=2), vllm.url, through=shared)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert first not in vllm.folders["adapter"]
    assert_serves(vllm, shared.with_name("adapter"))
