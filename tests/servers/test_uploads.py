"""What `push` guarantees with no shared folder, against an imitation of SGLang, and what an upload holds."""

import io
import json
import time

import pytest
import safetensors.torch
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.operations.convert import convert_in_memory
from lora_bridge.servers import receipts
from lora_bridge.servers.server import Export
from lora_bridge.tools.sglang import uploads as sglang_uploads
from lora_bridge.tools.vllm import uploads as vllm_uploads
from tests.support import FIXTURES, case

UPLOAD = "/load_lora_adapter_from_tensors"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def routes(server):
    found = [route for route, _ in server.requests]
    server.requests.clear()
    return found


def as_a_new_process():
    receipts._in_this_process.clear()


def test_a_later_command_replaces_its_own_adapter_and_probes_nothing(sglang, save):
    lora_bridge.push(save(), sglang.url)
    assert "/generate" in routes(sglang)
    as_a_new_process()
    done = lora_bridge.push(save(times=2), sglang.url)
    assert "/generate" not in routes(sglang) and sglang.folders == {"adapter": "__tensor__"}
    found = lora_bridge.verify(save(times=2), sglang.url)
    assert (found.verdict, found.version) == ("applied", done.version)
    assert lora_bridge.verify(save(), sglang.url).verdict == "different"
    with pytest.raises(LoraBridgeError, match="has another source"):
        lora_bridge.push(save("another"), sglang.url)


def test_an_adapter_in_memory_leaves_no_file(sglang, base, cache):
    found = case("qwen3_moe-all")
    for _ in range(2):
        lora_bridge.push(lora_bridge.open_adapter(found.tensors, found.config, model=base), sglang.url)
    assert sglang.folders == {"adapter": "__tensor__"} and not [*cache.glob("*/receipts"), *cache.glob("*/pushed")]


def test_a_restart_and_a_dropped_kind_are_noticed(sglang, save):
    lora_bridge.push(save(), sglang.url)
    sglang.folders.clear()
    sglang.drops = "experts"
    with pytest.raises(LoraBridgeError, match=r"would drop mlp\.experts"):
        lora_bridge.push(save(), sglang.url)
    assert not sglang.folders


def test_the_last_four_names_stay_and_so_do_those_of_others(sglang, save):
    sglang.hold("policy-best", lora_bridge.convert(save(), save().with_name("served"), to="sglang").path)
    sglang.folders["policy-best"] = "__tensor__"
    names = []
    for _ in range(6):
        as_a_new_process()
        names.append(lora_bridge.push(save(), sglang.url, name="policy-{version}").name)
    assert list(sglang.folders) == ["policy-best", *names[2:]]


def test_an_upload_that_is_refused_leaves_the_old_adapter(sglang, save):
    version = lora_bridge.push(save(), sglang.url).version
    sglang.before[UPLOAD] = lambda body: (400, {"error_message": "no room"})
    with pytest.raises(LoraBridgeError, match=f"(?s)no room.*still {version}"):
        lora_bridge.push(save(times=2), sglang.url)
    assert lora_bridge.verify(save(), sglang.url, against="peft")


@pytest.mark.parametrize("failures", [1, 3, 4])
def test_a_failure_after_the_unload_leaves_the_name_with_an_adapter(failures, sglang, save):
    lora_bridge.push(save(), sglang.url)
    answers = [(503, {})] * failures
    sglang.before[UPLOAD] = lambda body: answers.pop() if answers and body["lora_name"] == "adapter" else None
    lora_bridge.push(save(times=2), sglang.url)
    assert lora_bridge.verify(save(times=2), sglang.url, against="peft")


def test_only_an_abandoned_temporary_adapter_is_cleared(sglang, save):
    old, recent = (f"lora-bridge-{int(time.time()) - seconds}-0a" for seconds in (4000, 10))
    sglang.folders |= dict.fromkeys((old, recent), "__tensor__")
    lora_bridge.push(save(), sglang.url)
    assert set(sglang.folders) == {recent, "adapter"}


def test_a_server_that_evicts_and_one_with_a_shared_folder_get_a_folder(sglang, save, shared):
    lora_bridge.push(save(), sglang.url, name="named", through=shared)
    sglang.flags = {"max_host_loras": 4}
    lora_bridge.push(save(), sglang.url, name="evicting")
    assert UPLOAD not in routes(sglang) and set(sglang.folders) == {"named", "evicting"}


def test_a_server_with_shared_outer_factors_is_sent_no_other_adapter(sglang, save):
    sglang.flags = {"experts_shared_outer_loras": True}
    with pytest.raises(LoraBridgeError, match="the experts differ in"):
        lora_bridge.push(save(), sglang.url)
    assert not any(
        "experts" in key for route, body in sglang.requests if route == UPLOAD for key in body["expected_checksums"]
    )


def packed(run):
    adapter = lora_bridge.open_adapter(FIXTURES / "bridge" / run, model=case("qwen3_moe-all").base)
    done = convert_in_memory(adapter, "vllm", {"vllm_version": "0.36"}, views=True, repack=vllm_uploads.packed)
    path = receipts.Receipts("").path_of("20260101-000000-0000", "") / "vllm"
    return Export(path, done.config, adapter, done.tensors)


@pytest.mark.parametrize("run", ["shared_tp2_ep2", "shared_outer", "per_expert_tp2_ep2_pp2"])
def test_the_bytes_for_vllm_are_those_that_megatron_holds(run):
    from torch.distributed.checkpoint import FileSystemReader

    export = packed(run)
    body = vllm_uploads.body_of(export)
    data = b"".join(map(bytes, body.chunks))
    sent = sum(tensor.numel() for tensor in safetensors.torch.load(data).values())
    saved = FileSystemReader(FIXTURES / "bridge" / run / "iter_0000001").read_metadata().state_dict_metadata
    held = 0
    for key, entry in saved.items():
        if key.endswith(("linear_in.weight", "linear_out.weight")):
            # A checkpoint repeats a shared factor for each expert.
            is_outer = key.endswith(("fc1.adapter.linear_in.weight", "fc2.adapter.linear_out.weight"))
            is_shared = ".experts." in key and (run == "shared_tp2_ep2" or (run == "shared_outer" and is_outer))
            held += 2 * entry.size[-2:].numel() if is_shared else entry.size.numel()
    assert (len(data), sent) == (body.size, held)


@pytest.mark.parametrize("ranks", [1, 3])
def test_sglang_gets_a_shared_factor_once_and_no_more_of_a_storage_than_is_used(ranks):
    whole = torch.randn(64, 64, 64)
    body = sglang_uploads.body_of({}, {"shared": whole[:1].repeat(64, 1, 1), "slice": whole[0]}, ranks)
    data = io.BytesIO()
    data.writelines(body.chunks)
    payloads = json.loads(data.getvalue())["serialized_named_tensors"]
    assert (data.tell(), len(payloads)) == (body.size, ranks) and len(payloads[0]) < 3 * whole[0].nbytes
