"""Mamba mixers and sparse attention, as far as they need no Bridge. `tests/tools/bridge` has their judge."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges.derived_models import CONFIGS
from tests.support import renamed, save_adapter, without
from tests.tools.bridge.test_checkpoints import read_whole

MAMBA, SPARSE = CONFIGS["nemotron_h"], CONFIGS["glm_moe_dsa"]
B = "decoder.layers.0.mixer.in_proj.adapter.linear_out.weight"


def adapter_on(module, rows, model, folder):
    key = f"base_model.model.model.layers.0.{module}.lora_"
    tensors = {f"{key}A.weight": torch.randn(2, 24), f"{key}B.weight": torch.randn(rows, 2)}
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 5, "target_modules": [f"layers.0.{module}"]}
    return lora_bridge.open_adapter(save_adapter(folder / "adapter", tensors, config), model=model)


@pytest.fixture
def mamba(tmp_path):
    return adapter_on("mixer.in_proj", 80, MAMBA, tmp_path)


@pytest.mark.stress
@pytest.mark.parametrize("to", ["megatron", "megatron-bridge"])
def test_mambas_rows_come_back_from_two_ranks(to, mamba, tmp_path):
    done = lora_bridge.convert(mamba, tmp_path / "out", to=to, tp=2)
    assert lora_bridge.diff(mamba, lora_bridge.open_adapter(done.path, model=MAMBA)).same


@pytest.mark.stress
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: without(tensors, r"\.dt$"), r"weight\.dt is missing"),
        (lambda tensors: tensors | {f"{B}.C": torch.ones(10, 3)}, "not matrices of one rank"),
        (lambda tensors: tensors | {f"{B}.x": tensors[f"{B}.B"], f"{B}.B": tensors[f"{B}.x"]}, "has parts of"),
    ],
    ids=["missing", "rank", "sizes"],
)
def test_parts_that_do_not_make_mambas_b(change, message, mamba, tmp_path):
    done = lora_bridge.convert(mamba, tmp_path / "out", to="megatron-bridge")
    dcp.save(change(read_whole(done.path / "iter_0000001")), checkpoint_id=tmp_path / "changed", no_dist=True)
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.open_adapter(tmp_path / "changed", model=MAMBA, source_alpha=5)


def test_an_indexer_is_proved_on_the_newest_bridge_alone(tmp_path):
    adapter = adapter_on("self_attn.indexer.wk", 6, SPARSE, tmp_path)
    for release, verdict in (("0.6", "unproved"), ("0.8", "applied")):
        done = lora_bridge.convert(adapter, tmp_path / release, to="megatron-bridge", bridge_version=release)
        report = lora_bridge.check(done.path, consumer="megatron-bridge", model=SPARSE, bridge_version=release)
        assert report.verdict == verdict
        assert any("is unproved on glm_moe_dsa" in note for note in done.notes) == (verdict == "unproved")

    tensors = renamed(read_whole(done.path / "iter_0000001"), r"adapter\.linear_in", "lora_A.default")
    tensors = renamed(tensors, r"adapter\.linear_out", "lora_B.default")
    dcp.save(tensors, checkpoint_id=tmp_path / "swift", no_dist=True)
    with pytest.raises(LoraBridgeError, match=r"ms-swift holds the rows of .*linear_wk is unproved"):
        lora_bridge.open_adapter(tmp_path / "swift", model=SPARSE, source_alpha=5, layer_numbering="hybrid")
