import json
import os
import re

import pytest
from safetensors.torch import load_file, save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.support import CONFIG, WEIGHTS, assert_identical, case, edit_json, files, read_json, without

QWEN, HYBRID = case("qwen3_moe-all"), case("qwen3_5_moe_vl-all")
LAYOUTS = [{"tp": 2}, {"ep": 4}, {"pp": 2}, {"etp": 2}, {"tp": 2, "ep": 2, "pp": 2, "etp": 2}]
O_PROJ = "base_model.model.model.layers.1.self_attn.o_proj"


def shards(folder, found=QWEN, **layout):
    return lora_bridge.convert(
        found.copy(folder.with_name(f"{folder.name}-source")), folder, to="megatron", **layout
    ).path


def rewrite(folder, number, change=lambda tensors: tensors, entries=None):
    """Save a shard again as another program would: with no marker, and a manifest to match."""
    (weights,) = folder.glob(f"adapter_model-{number:02d}-*")
    (manifest,) = folder.glob(f"adapter_manifest-{number:02d}-*")
    tensors = change({key: value.clone() for key, value in load_file(weights).items()})
    known = read_json(manifest) | (entries or {})
    save_file(tensors, weights)
    manifest.write_text(json.dumps({key: known[key] for key in tensors}))


def foreign(folder, found=QWEN, **layout):
    shards(folder, found, **layout)
    for number in range(len(list(folder.glob("adapter_model-*")))):
        rewrite(folder, number + 1)
    return folder


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    ["qwen3_moe-all", "qwen3_5_moe_vl-all", "qwen3_next-all", "gpt_oss-all", "deepseek_v3-all", "qwen3_moe-embeddings"],
)
def test_the_merged_adapter_is_the_same_bytes_from_any_topology(name, tmp_path):
    found = case(name)
    previous = shards(tmp_path / "whole", found)
    lora_bridge.convert(previous, tmp_path / "expected", to="peft")
    assert_identical(load_file(tmp_path / "expected" / WEIGHTS), found.tensors)
    for index, layout in enumerate(LAYOUTS):
        previous = lora_bridge.convert(previous, tmp_path / f"shards{index}", to="megatron", **layout).path
        before = files(previous)
        lora_bridge.convert(previous, tmp_path / f"merged{index}", to="peft")
        assert files(tmp_path / f"merged{index}") == files(tmp_path / "expected")
        assert files(previous) == before


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tp": 3}, "4 attention heads"),
        ({"ep": 3}, "4 experts"),
        ({"pp": 3}, "2 layers"),
        ({"etp": 4}, "10 rows of layers.0.mlp.experts"),
        ({"tp": 0}, "an int from 1"),
    ],
)
def test_a_layout_that_does_not_divide_the_model(layout, message, tmp_path):
    with pytest.raises(LoraBridgeError, match=message):
        shards(tmp_path / "out", **layout)


@pytest.mark.parametrize(
    "lost", ["adapter_model-02-of-04.safetensors", "adapter_manifest-04-of-04.json", "*-03-of-04*"]
)
def test_a_missing_file(lost, tmp_path):
    for path in shards(tmp_path / "out", ep=4).glob(lost):
        path.unlink()
    with pytest.raises(LoraBridgeError, match=f"lacks .*{re.search(r'..-of-04', lost)[0]}"):
        lora_bridge.open_adapter(tmp_path / "out")


@pytest.mark.parametrize("ep", [2, 4])
def test_a_stale_file(ep, tmp_path):
    old, new = shards(tmp_path / "old", ep=ep), shards(tmp_path / "new", ep=2)
    for path in old.glob("*-02-of-*"):
        path.rename(new / path.name)
    with pytest.raises(LoraBridgeError, match=r"-02-of-.* one is stale"):
        lora_bridge.open_adapter(new)


def test_an_unmarked_file_that_is_much_older_is_refused(tmp_path):
    folder = foreign(tmp_path / "out", ep=2)
    os.utime(folder / "adapter_model-02-of-02.safetensors", (0, 0))
    with pytest.raises(LoraBridgeError, match=r"(?s)02-of-02.* older.*stale-files"):
        lora_bridge.open_adapter(folder)
    assert lora_bridge.diff(folder, foreign(tmp_path / "fresh", ep=2), allow=["stale-files"]).same


@pytest.mark.parametrize(
    ("layout", "lost", "message"),
    [
        ({"ep": 2}, ".", r"experts\.2\.\w+ is missing"),
        ({"tp": 2}, "o_proj", r"has the slice of .*o_proj.lora_A.weight"),
        ({"pp": 2}, ".", r"lacks model\.layers\.1\."),
    ],
)
def test_a_rank_that_saved_too_little(layout, lost, message, tmp_path):
    rewrite(foreign(tmp_path / "out", **layout), 2, lambda tensors: without(tensors, lost))
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.open_adapter(tmp_path / "out")


@pytest.mark.parametrize("drift", [0, 1e-6])
def test_replicas_must_agree(drift, tmp_path):
    folder, key = foreign(tmp_path / "out", tp=2), f"{O_PROJ}.lora_B.weight"
    entry = {key: read_json(folder / "adapter_manifest-01-of-02.json")[key]}
    rewrite(folder, 2, lambda tensors: tensors | {key: QWEN.tensors[key] + drift}, entry)
    if drift:
        with pytest.raises(LoraBridgeError, match=r"replicas of .*o_proj.lora_B.* disagree"):
            lora_bridge.convert(folder, to="peft")
    else:
        assert_identical(lora_bridge.convert(folder, to="peft").tensors, QWEN.tensors)


@pytest.mark.parametrize(
    "change",
    [
        {"shard_rank": 0},
        {"shard_rank": 2},
        {"shard_world_size": 4},
        {"export_shard_dim": 0},
        {"export_shard_strategy": "x"},
    ],
    ids=str,
)
def test_a_manifest_that_does_not_describe_its_shard(change, tmp_path):
    manifest, key = shards(tmp_path / "out", tp=2) / "adapter_manifest-02-of-02.json", f"{O_PROJ}.lora_A.weight"
    edit_json(manifest, **{key: read_json(manifest)[key] | change})
    with pytest.raises(LoraBridgeError, match=key):
        lora_bridge.open_adapter(manifest.parent)


def test_a_manifest_with_other_keys(tmp_path):
    edit_json(shards(tmp_path / "out", tp=2) / "adapter_manifest-02-of-02.json", stray={})
    with pytest.raises(LoraBridgeError, match=r"adapter_manifest-02-of-02\.json does not match .* stray"):
        lora_bridge.open_adapter(tmp_path / "out")


def test_older_shards_with_no_manifest(tmp_path):
    for name, found in (("qwen", QWEN), ("hybrid", HYBRID)):
        for path in foreign(tmp_path / name, found, tp=2, ep=2, etp=2).glob("adapter_manifest-*"):
            path.unlink()
    assert_identical(lora_bridge.convert(tmp_path / "qwen", to="peft").tensors, QWEN.tensors)
    with pytest.raises(LoraBridgeError, match=r"in_proj_qkv.* no manifest"):
        lora_bridge.open_adapter(tmp_path / "hybrid")


def test_shards_beside_a_whole_file_need_a_choice(tmp_path):
    folder = shards(tmp_path / "out", ep=2)
    save_file(without(QWEN.tensors, "experts"), folder / WEIGHTS)
    with pytest.raises(LoraBridgeError, match="Name the one to read"):
        lora_bridge.open_adapter(folder)
    assert lora_bridge.open_adapter(folder / WEIGHTS).format == "peft"
    assert lora_bridge.open_adapter(folder / "adapter_model-01-of-02.safetensors").format == "megatron"
    assert read_json(folder / CONFIG)["r"] == QWEN.config["r"]
