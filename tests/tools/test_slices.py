"""Every kind of checkpoint that ranks save in slices meets the same accidents, and none may give an adapter."""

import os
import shutil
import zipfile

import numpy
import pytest
from safetensors.torch import load_file, save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.judges.tiny_models import CONFIGS
from tests.support import FIXTURES, case, copy_tree, edit_json, read_json


def shards(folder):
    """With no marker, as ART saves them."""
    found = case("qwen3_moe-all")
    lora_bridge.convert(found, folder, to="megatron", tp=2, model=found.base)
    for file in folder.glob("*.safetensors"):
        save_file({key: value.clone() for key, value in load_file(file).items()}, file)
    return sorted(folder.glob("*.safetensors")), {}


def distributed_checkpoint(folder):
    copy_tree(FIXTURES / "bridge/shared_tp2_ep2", folder)
    about = read_json(folder / "about.json")
    return sorted(folder.rglob("*_0.distcp")), {"model": CONFIGS[about["model"]] | about["config"]}


def megatron_rank_files(folder):
    copy_tree(FIXTURES / "runs/skyrl_canonical_tp2/run", folder)
    shutil.rmtree(folder / "global_step_3/policy/lora_adapter", ignore_errors=True)
    return sorted(folder.rglob("adapter_tp*.pt")), {}


def fsdp_rank_files(folder, name="verl_fsdp2"):
    copy_tree(FIXTURES / "runs" / name / "run", folder)
    return sorted(folder.rglob("model_world_size_*.pt")), {}


def replicated_shards(folder):
    (first, second), options = shards(folder)
    key = "base_model.model.model.layers.0.self_attn.o_proj.lora_B.weight"
    save_file(load_file(second) | {key: load_file(first)[key]}, second)
    manifests = sorted(folder.glob("*manifest*"))
    edit_json(manifests[1], **{key: read_json(manifests[0])[key]})
    return [first, second], options


def replicated_fsdp_rank_files(folder):
    return fsdp_rank_files(folder, "verl_fsdp2_ddp")


def replicated_megatron_rank_files(folder):
    (first, second), options = megatron_rank_files(folder)
    for file in (first, second):
        shutil.copy2(file, file.with_name(file.name.replace("dp0", "dp1")))
    return [first, second], options


def doubled(file):
    """As another step would have saved it."""
    if file.suffix == ".safetensors":
        return save_file({key: 2 * value for key, value in load_file(file).items()}, file)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, (numpy.frombuffer(data, "float32") * 2).tobytes() if "/data/" in name else data)
    return None


KINDS = [shards, distributed_checkpoint, megatron_rank_files, fsdp_rank_files]
ACCIDENTS = {
    "missing": lambda files: files[1].unlink(),
    "older": lambda files: os.utime(files[1], (0, 0)),
    "duplicate": lambda files: shutil.copy2(files[0], files[1]),
}


@pytest.mark.parametrize("accident", ACCIDENTS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_ranks_file_is(accident, kind, tmp_path):
    files, options = kind(tmp_path / "run")
    assert lora_bridge.convert(tmp_path / "run", to="peft", **options).tensors
    ACCIDENTS[accident](files)
    with pytest.raises(LoraBridgeError):
        lora_bridge.convert(tmp_path / "run", to="peft", **options)


# A distributed checkpoint keeps one replica of each slice, and so has none to compare.
@pytest.mark.parametrize("kind", [replicated_shards, replicated_megatron_rank_files, replicated_fsdp_rank_files])
def test_a_replica_is_from_another_step(kind, tmp_path):
    files, options = kind(tmp_path / "run")
    assert lora_bridge.convert(tmp_path / "run", to="peft", **options).tensors
    doubled(files[0])
    for file in files[0].parent.iterdir():
        file.touch()  # or its age would tell
    with pytest.raises(LoraBridgeError, match=r"replicas of .* disagree"):
        lora_bridge.convert(tmp_path / "run", to="peft", **options)
