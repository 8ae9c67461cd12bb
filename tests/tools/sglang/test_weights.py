"""Weight streams into SGLang: after its own update, its log-probabilities must be those of PEFT's merge."""

import shlex
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from lora_bridge import refit
from lora_bridge.tools.sglang.model_types import support_of
from tests.judges import launching, ranks, sglang_engine, sglang_models, sglang_server, tiny_models
from tests.judges.sglang_models import base_of
from tests.snippets import examples, run_example
from tests.support import without
from tests.tools.sglang.test_push import KEY, distance, generate

# isort: split
from sglang.srt.utils import init_custom_process_group

pytestmark = pytest.mark.suite("sglang")

PROVED = [name for name, config in tiny_models.CONFIGS.items() if support_of(config["model_type"]) == "proved"]
# DeltaNet is slow, so Qwen3.5's dense model runs as text only, and its MoE as multimodal.
FAMILIES = [name for name in PROVED if name not in ("qwen3_5_vl", "qwen3_5_moe")]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep
def test_its_updater_takes_the_stream_and_ends_with_pefts_merge(family):
    # With no LoRA the experts run on a plain CPU path, which the judge's GLM would leave unscaled.
    base = base_of(family, routed_scaling_factor=1.0) if family == "glm4_moe" else base_of(family)
    found, weights = base.train(), without(base.model.state_dict(), "visual")
    stream = refit.WeightStream(weights, found, model=base.folder, bucket_bytes=3000)
    # It starts with random weights, so a tensor that does not arrive shows.
    line = shlex.join([*sglang_engine.COMMAND, "--model-path", str(base.folder), "--load-format", "dummy"]) + base.flags
    served = sglang_engine.log_probabilities_after_update(line, stream.buckets())
    assert sglang_models.distance(served, base.with_update(found.update)) < 1e-2
    assert sglang_models.distance(served, base.with_update({})) > 1


def test_with_lora_it_silently_drops_the_experts_of_a_stream():
    """Which is why `send_to_sglang` refuses such a server."""
    base = base_of("qwen3_moe")
    found = base.train()
    line = base.line(found.folder).partition(" --lora-paths")[0] + " --max-lora-rank 1 --lora-target-modules all"
    served = sglang_engine.log_probabilities_after_update(line, refit.WeightStream(base.folder, found).buckets())
    assert sglang_models.distance(served, base.with_update(without(found.update, "experts"))) < 1e-2


def join_a_group(http):
    listener = socket.create_server((launching.HOST, 0))  # or the store would listen on every address
    port = listener.getsockname()[1]
    request = {"master_address": launching.HOST, "master_port": port, "rank_offset": 1, "world_size": 2}
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(http.post, "/init_weights_update_group", json=request | {"backend": "gloo"})
        store = torch.distributed.TCPStore(launching.HOST, port, 2, is_master=True, master_listen_fd=listener.detach())
        store = torch.distributed.PrefixStore("weight_update_group", store)
        group = init_custom_process_group("gloo", store=store, world_size=2, rank=0, group_name="weight_update_group")
        joined.result().raise_for_status()
    return group


def test_send_to_sglang_updates_a_real_server(tmp_path, monkeypatch):
    base = base_of("qwen3_moe")
    first, second = base.train(["q_proj"], ["experts.down_proj"]), base.train()
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", KEY)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").symlink_to(base.folder)
    (tmp_path / "adapter").symlink_to(second.folder)

    def train():
        with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False) as http:
            group = join_a_group(http)
            stream = refit.WeightStream("base", first, bucket_bytes=9000, only_changed=True)
            generate(http, None)  # so that a cache that was not flushed would show
            refit.send_to_sglang(stream, url, group=group)
            errors = [distance(generate(http, None), first.folder)]
            run_example(examples()["lora_bridge.refit.samplers.send_to_sglang"], url=url, group=group)
            errors.append(distance(generate(http, None), second.folder))
            with pytest.raises(refit.RefitError, match=r"(?s)another name.*make a new group"):
                refit.send_to_sglang(stream, url, group=group, group_name="another name")
            http.post("/begin_weight_update", json={}).raise_for_status()  # the failed update was ended
            return errors

    with sglang_server.serve(f"--model-path {shlex.quote(str(base.folder))} --admin-api-key {KEY}") as url:
        (errors,) = ranks.launch(train, 1)
    print(errors)
    assert max(errors) < 1e-4
