"""Plain `verify` against a real `vllm serve`: each fault is named, and no right adapter fails."""

import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import lora_bridge
from tests.judges import tiny_models, vllm_server
from tests.judges.vllm_bases import base_of
from tests.support import CONFIG, WEIGHTS, edit_json

pytestmark = pytest.mark.suite("vllm-verify")

TARGETS = {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def serving(base, flags=""):
    line = f"vllm serve {shlex.quote(str(base.checkpoint))} --enable-lora --max-lora-rank 8 --block-size 16 {flags}"
    return vllm_server.serve(line, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1")


def changed(folder, to, change):
    """A copy, in which each tensor is what `change` makes of its key and itself. None leaves it out."""
    shutil.copytree(folder, to)
    tensors = {key: change(key, tensor) for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, to / WEIGHTS, {"format": "pt"})
    return to


def test_five_faults_are_named(tmp_path):
    base, source = base_of("mixtral"), tmp_path / "source"
    base.adapt(source, **TARGETS)
    right = lora_bridge.convert(source, tmp_path / "right", to="vllm").path
    faults = {
        "another step": lambda key, tensor: tensor + 0.01 * tiny_models.seeded(key, tensor.shape),
        "at 0.5 times its scale": lambda key, tensor: tensor / 2 if "lora_B" in key else tensor,
        r"lacks \S*layers\.1\.\S*experts": lambda key, t: None if "layers.1." in key and "experts" in key else t,
        r"lacks \S*v_proj": lambda key, tensor: None if "v_proj" in key else tensor,
    }
    with serving(base) as server:
        for number, (cause, change) in enumerate(faults.items()):
            name = f"fault-{number}"
            request = {"lora_name": name, "lora_path": str(changed(right, tmp_path / name, change))}
            server.http.post("/v1/load_lora_adapter", json=request).raise_for_status()
            result = lora_bridge.verify(source, server.url, name=name)
            print(result.verdict, result.findings[0].problem)
            assert not result.ok and re.search(cause, result.findings[0].problem)
        other = shutil.copytree(base.checkpoint, tmp_path / "elsewhere" / base.checkpoint.name)
        weights = {key: 1.1 * tensor for key, tensor in load_file(other / "model.safetensors").items()}
        save_file(weights, other / "model.safetensors", {"format": "pt"})
        edit_json(source / CONFIG, base_model_name_or_path=str(other))
        with pytest.raises(lora_bridge.LoraBridgeError, match="serves another base"):
            lora_bridge.verify(source, server.url, name="fault-0")


@pytest.mark.parametrize(("dtype", "served_in"), [("float32", "float32"), ("bfloat16", "float16")])
def test_right_adapters_pass(dtype, served_in, tmp_path):
    """Ten of each dtype, at several ranks and strengths. Triton's interpreter cannot compute in bfloat16."""
    base = base_of("llama")
    with serving(base, f"--dtype {served_in}") as server:
        for number in range(10):
            saved = tmp_path / f"saved-{number}"
            base.adapt(saved, r=1 + number % 8, lora_alpha=2 + number, target_modules=LINEAR[number % 7 :][:2])
            source = changed(saved, tmp_path / f"source-{number}", lambda _, tensor: tensor.to(getattr(torch, dtype)))
            lora_bridge.push(source, server.url, name="policy")
            result = lora_bridge.verify(source, server.url, name="policy")
            print(number, result.verdict, f"effect {result.effect:.1e}, noise {result.noise:.1e}")
            assert result.ok, result.findings
