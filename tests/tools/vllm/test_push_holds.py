"""Pushes to a busy `vllm serve` with default flags. `./dev older-vllm` runs this on 0.25.1."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lora_bridge
from tests.judges import launching, vllm_server
from tests.judges.vllm_bases import PROMPT, base_of
from tests.surveys import vllm_proof
from tests.surveys.bases import save_base

pytestmark = pytest.mark.suite("vllm-push")

TARGETS = {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def test_three_pushes_with_a_request_in_flight_and_a_second_name(tmp_path):
    """The server holds one adapter at a time, so each name evicts the other."""
    base, long_prompt = base_of("mixtral"), [*PROMPT, *PROMPT[:6]]
    model = base.adapt(tmp_path / "other", **TARGETS)
    model.peft_config["default"].base_model_name_or_path = str(base.checkpoint)
    line = f"vllm serve {shlex.quote(str(base.checkpoint))} --enable-lora --max-lora-rank 8"
    line += " --block-size 16 --enable-prompt-tokens-details"
    pattern = "policy-{version}" if launching.OLDER_VLLM else "policy"
    with vllm_server.serve(line, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server, ThreadPoolExecutor() as clients:
        push = {"url": server.url, "through": tmp_path / "shared"}
        lora_bridge.push(model, name="other", **push)
        name, earlier = lora_bridge.push(model, name=pattern, **push).name, None
        server.generate(long_prompt, name)
        for _ in range(3):
            earlier = server.generate(long_prompt, name)[0]
            with torch.no_grad():
                for parameter in (own for key, own in model.named_parameters() if "lora_B" in key):
                    parameter.copy_(parameter.roll(1, 0))
            request = {"model": name, "prompt": PROMPT[:2], "max_tokens": 4, "ignore_eos": True, "stream": True}
            with server.http.stream("POST", "/v1/completions", json=request) as accepted:
                lines = accepted.raise_for_status().iter_lines()
                next(lines)
                in_flight = clients.submit(list, lines)
                name = lora_bridge.push(model, name=pattern, **push).name
                server.generate(PROMPT[:2], "other")
                assert "data: [DONE]" in in_flight.result()
            (fresh, cached_before), (again, cached) = (server.generate(long_prompt, name) for _ in range(2))
            print(f"{fresh.distance(model):.1e}, cached {again.distance(model):.1e}, old {earlier.distance(model):.1e}")
            assert (cached_before, cached) == (0, 16)
            assert max(fresh.distance(model), again.distance(model)) < 1e-4 < 0.1 < earlier.distance(model)
        if launching.OLDER_VLLM:
            with pytest.raises(lora_bridge.LoraBridgeError, match="keys its prefix cache by name"):
                lora_bridge.push(model, name="other", **push)


@pytest.mark.skipif(not launching.OLDER_VLLM, reason="the newest has no LoRA layer for Phi-3's qkv_proj")
def test_phi3_with_every_linear_layer_adapted(tmp_path):
    base = save_base("phi3", tmp_path / "base")
    modules = [(site, site.leaf) for site in base.spec.sites if site.layer is not None]
    model = vllm_proof.adapt(base, modules, tmp_path / "source")
    options = {"model": base.checkpoint, "vllm_version": "0.25.1"}
    done = lora_bridge.convert(tmp_path / "source", tmp_path / "served", to="vllm", **options)
    with vllm_server.serve(done.next_step) as server:
        scores = server.score(PROMPT, "adapter")
    print(f"error {scores.distance(model):.1e}, effect {scores.distance(base.model):.1e}")
    assert scores.distance(model) < 1e-4 < 0.1 < scores.distance(base.model)
