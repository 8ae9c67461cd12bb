"""Remote storage, on fsspec's file system in memory. test_minio.py runs the same cases on a real server."""

import errno
import os
import secrets
import shutil

import pytest

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.storage.staging import uploading
from tests.storage.bucket_cases import *  # noqa: F403
from tests.storage.bucket_cases import QWEN, Bucket
from tests.support import CONFIG, edit_json, files


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr("lora_bridge.storage.hub.BUCKET_SCHEMES", ("memory",))
    return Bucket(f"memory://bucket/{secrets.token_hex(4)}")


def test_a_missing_package_names_the_extra():
    with pytest.raises(LoraBridgeError, match=r"(?s)extra `remote`.*adlfs"):
        lora_bridge.open_adapter("az://container/run")
    with pytest.raises(LoraBridgeError, match="no kind of storage"):
        lora_bridge.convert(QWEN, "s4://bucket/run", to="peft", model=QWEN.base)


def test_a_file_cannot_send_us_to_a_host_and_its_secret_is_not_written(tmp_path):
    with pytest.raises(LoraBridgeError, match="only a bucket's URL"):
        lora_bridge.open_adapter(rebased(QWEN.copy(tmp_path / "one"), "http://127.0.0.1:1/base"))
    adapter = rebased(QWEN.copy(tmp_path / "two"), "s3://key:secret@bucket/base")
    done = lora_bridge.convert(adapter, tmp_path / "out", to="vllm", model=QWEN.base)
    assert "secret" not in f"{done!r} {files(done.path)}"


def rebased(folder, name):
    edit_json(folder / CONFIG, base_model_name_or_path=name)
    return folder


@pytest.mark.parametrize("driver", ["bucket {} fuse.gcsfuse", "mountpoint-s3 {} fuse", "unknown {} fuse.new"])
def test_a_mounted_bucket_gets_each_file_once_and_the_config_last(driver, tmp_path, monkeypatch):
    """An imitation of a mount: a line in the table of mounts, and calls that fail as they do there."""
    (mount := tmp_path / "a mount").mkdir()
    (tmp_path / "mounts").write_text(driver.format(str(mount).replace(" ", r"\040")) + " rw 0 0\n")
    monkeypatch.setattr(uploading, "_MOUNTS", tmp_path / "mounts")
    options = {"to": "megatron", "tp": 2, "model": QWEN.base, "force": True}
    expected, copied, copy = files(lora_bridge.convert(QWEN, tmp_path / "local", **options).path), [], shutil.copyfile

    def unsupported(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in ("rename", "replace", "fsync", "link"):
        monkeypatch.setattr(os, name, unsupported)
    monkeypatch.setattr(shutil, "copyfile", lambda source, target: copied.append(copy(source, target)))
    for _ in range(2):
        copied.clear()
        assert lora_bridge.convert(QWEN, mount / "out", **options).path == mount / "out"
        assert files(mount / "out") == expected and len(copied) == len(expected) and copied[-1].endswith(CONFIG)
