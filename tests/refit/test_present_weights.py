"""Each pass of a stream sends what its sources are by then."""

import accelerate
import pytest
import torch
from peft.helpers import rescale_adapter_scale

import lora_bridge
from lora_bridge import LoraBridgeError, refit
from tests.checkpoints import published_tensors
from tests.judges import peft_loader
from tests.support import case, without

LLAMA = case("llama-all")
WEIGHTS = published_tensors(LLAMA)


def stream_of(source):
    stream = refit.WeightStream(WEIGHTS, source, model=LLAMA.base)
    assert_sends(stream, 1)
    return stream


def assert_sends(stream, factor, factors=None):
    """PEFT's own update times `factor`, or times its entry in `factors`."""
    update = {key: (factors or {}).get(key, factor) * delta for key, delta in LLAMA.update.items()}
    torch.testing.assert_close(dict(stream), {key: value + update.get(key, 0) for key, value in WEIGHTS.items()})


def save(folder, factor):
    return LLAMA.copy(folder, {key: value * (factor if "lora_B" in key else 1) for key, value in LLAMA.tensors.items()})


@pytest.mark.parametrize("given", [str, lora_bridge.open_adapter], ids=["a path", "an open adapter"])
@pytest.mark.parametrize(("first", "second"), [("checkpoint-1", "checkpoint-2"), (".", ".")], ids=["a step", "a save"])
def test_what_was_saved_since(given, first, second, tmp_path):
    save(tmp_path / first, 1)
    stream = stream_of(given(tmp_path))
    save(tmp_path / second, -3)
    assert_sends(stream, -3)


def test_a_source_that_has_other_tensors_by_then_is_refused_before_any_is_sent(tmp_path):
    stream = refit.WeightStream(WEIGHTS, save(tmp_path, 1), model=LLAMA.base, only_changed=True)
    LLAMA.copy(tmp_path, without(LLAMA.tensors, "mlp"))
    with pytest.raises(LoraBridgeError, match="not as announced"):
        next(iter(stream))


@pytest.mark.parametrize("given", [lambda model: model, lora_bridge.open_adapter], ids=["itself", "opened"])
def test_a_model_that_was_moved(given):
    model = peft_loader.load(LLAMA.base, LLAMA.folder)
    stream = stream_of(given(model))
    model.double().float()
    for name, parameter in model.named_parameters():
        parameter.data *= 2 if "lora_B" in name else 1
    assert_sends(stream, 2)


def test_a_model_that_was_offloaded():
    model = peft_loader.load(LLAMA.base, LLAMA.folder)
    stream = stream_of(model)
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    assert all(parameter.is_meta for parameter in model.parameters())
    assert_sends(stream, 1)


def test_a_model_that_was_rescaled():
    model = peft_loader.load(LLAMA.base, LLAMA.folder)
    stream, layer = stream_of(model), model.get_base_model().model.layers[0]
    with rescale_adapter_scale(model, 0.25):
        assert_sends(stream, 0.25)
    layer.self_attn.q_proj.set_scale("default", 3)
    layer.mlp.up_proj.set_scale("default", 0)
    assert_sends(stream, 1, {"model.layers.0.self_attn.q_proj.weight": 3, "model.layers.0.mlp.up_proj.weight": 0})
