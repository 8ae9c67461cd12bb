"""What must hold in any remote storage. Each file that imports these gives them a `bucket`."""

from contextlib import ExitStack
from pathlib import PurePosixPath
from types import SimpleNamespace

import fsspec
import pytest
import torch
from safetensors.torch import save_file

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.operations import watch
from lora_bridge.operations.delivery import Route
from lora_bridge.operations.push import findings_of
from lora_bridge.storage import ranges
from lora_bridge.tools.table import formats
from tests import mock_servers
from tests.judges import tiny_models
from tests.sources.test_hub import base_of
from tests.support import FIXTURES, WEIGHTS, assert_identical, case, files, read_json, release_for

QWEN = case("qwen3_moe-all")
RUNS = (
    "verl_overlap_tp2",
    "verl_fsdp1",
    "skyrl_fsdp",
    "miles_etp2",
    "swift_deepseek_rslora_tp2",
    "automodel_rank_scaling",
)


class Bucket:
    """A prefix of its own for one test."""

    def __init__(self, url):
        self.url, self.storage = url, fsspec.url_to_fs(url)[0]

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def upload(self, folder, name):
        self.storage.pipe({self / f"{name}/{file}": data for file, data in files(folder).items()})
        return self / name

    def files(self, name):
        self.storage.invalidate_cache()
        root = self.storage._strip_protocol(self / name)
        return {
            str(PurePosixPath(file).relative_to(root)): self.storage.cat_file(file) for file in self.storage.find(root)
        }


@pytest.fixture(autouse=True)
def one_name_for_all_saves(monkeypatch):
    """A set of shards has a random one."""
    monkeypatch.setattr("lora_bridge.tools.shards.secrets", SimpleNamespace(token_hex=lambda _: "0"))


@pytest.mark.parametrize("to", list(formats()))
def test_every_format_has_the_bytes_that_it_has_on_disk(to, bucket, tmp_path):
    options = {
        "model": QWEN.base,
        **release_for(to),
        **({"tp": 2, "ep": 2} if to == "megatron" else {}),
    }
    local = lora_bridge.convert(QWEN, tmp_path / "out", to=to, **options).path
    done = lora_bridge.convert(bucket.upload(QWEN, "in"), bucket / "out", to=to, **options)
    expected = {name: data.replace(bytes(local), b"./out") for name, data in files(local).items()}
    assert done.path == bucket / "out" and bucket.files("out") == expected
    if to != "gguf":
        found, wanted = (lora_bridge.convert(one, to="peft", model=QWEN.base).tensors for one in (done.path, local))
        assert_identical(found, wanted)


@pytest.mark.parametrize("name", RUNS)
def test_a_trainers_run(name, bucket):
    run, options = FIXTURES / "runs" / name, {"to": "peft", "expert_fc2": "as-trained"}
    found, expected = (
        lora_bridge.convert(one, model=base_of(run), **options)
        for one in (bucket.upload(run / "run", "run"), run / "run")
    )
    assert_identical(found.tensors, expected.tensors)


def test_a_pickled_adapter(bucket, tmp_path):
    folder = QWEN.copy(tmp_path / "adapter")
    (folder / WEIGHTS).unlink()
    torch.save(QWEN.tensors, folder / "adapter_model.bin")
    assert lora_bridge.diff(bucket.upload(folder, "adapter"), QWEN, model=QWEN.base).same


def test_a_merge_an_extraction_and_a_new_base(bucket, tmp_path):
    tiny_models.build(QWEN.base).save_pretrained(tmp_path / "base", max_shard_size="20KB")
    base, adapter = bucket.upload(tmp_path / "base", "base"), bucket.upload(QWEN, "adapter")
    local = lora_bridge.merge(QWEN, tmp_path / "merged", model=tmp_path / "base").path
    tuned = lora_bridge.merge(adapter, bucket / "merged", model=base).path
    assert bucket.files("merged") == files(local)
    lora_bridge.merge(adapter, tuned, model=base, force=True)
    extracted = lora_bridge.extract(tuned, bucket / "extracted", model=base, to="peft")
    assert extracted.config["base_model_name_or_path"] == base and extracted.share_kept > 0.9999
    assert lora_bridge.open_adapter(extracted.path).describe()["family"] == "qwen3_moe"
    norm = {"base_model.model.model.norm.weight": torch.zeros(read_json(QWEN.base / "config.json")["hidden_size"])}
    with_norm = bucket.upload(QWEN.copy(tmp_path / "norm", QWEN.tensors | norm, modules_to_save=["norm"]), "norm")
    served = lora_bridge.convert(with_norm, bucket / "served", model=base, to="vllm", merge_rest=bucket / "new")
    assert served.config["base_model_name_or_path"] == bucket / "new" and "config.json" in bucket.files("new")


def test_an_adapter_among_large_tensors_costs_its_own_size(bucket, tmp_path, monkeypatch):
    folder, asked = QWEN.copy(tmp_path / "adapter"), []
    save_file(
        QWEN.tensors | {"base_model.model.a.frozen": torch.zeros(2**22), "z.frozen": torch.zeros(2**22)},
        folder / WEIGHTS,
    )
    request = ranges.RemoteFile._request
    monkeypatch.setattr(
        ranges.RemoteFile, "_request", lambda file, blocks: asked.extend(blocks) or request(file, blocks)
    )
    found = lora_bridge.convert(bucket.upload(folder, "adapter"), to="peft", exclude=["frozen"])
    assert_identical(found.tensors, lora_bridge.convert(QWEN, to="peft", model=QWEN.base).tensors)
    assert 0 < len(asked) * ranges._BLOCK < 2**20


def test_a_file_that_is_larger_than_the_cache(bucket, monkeypatch):
    for name, value in {
        "_BLOCK": 64,
        "_CACHE": 64,
        "_AT_ONCE": 16,
        "_READ_AHEAD": 16,
        "_GAP": 1,
        "_cache": ranges._BlockCache(),
    }.items():
        monkeypatch.setattr(ranges, name, value)
    assert lora_bridge.diff(bucket.upload(QWEN, "adapter"), QWEN, model=QWEN.base).same


def test_a_file_that_is_saved_again_while_it_is_read(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_BLOCK", 1024)
    adapter = lora_bridge.open_adapter(bucket.upload(QWEN, "adapter"), model=QWEN.base)
    bucket.upload(QWEN.copy(tmp_path / "later", {key: 2 * value for key, value in QWEN.tensors.items()}), "adapter")
    with pytest.raises(LoraBridgeError, match=f"{bucket.url}/adapter/{WEIGHTS} changed while it was read"):
        lora_bridge.convert(adapter, to="peft")


def test_nothing_is_replaced_without_force_and_the_users_files_stay(bucket, tmp_path):
    options = {"to": "megatron", "model": QWEN.base}
    out = lora_bridge.convert(QWEN, bucket / "out", tp=2, **options).path
    bucket.storage.pipe({f"{out}/notes.txt": b"mine", bucket / "data/rows.csv": b"mine"})
    before = bucket.files("")
    for source, destination, force, cause in (
        (QWEN, out, False, f"{out} already exists"),
        (QWEN, bucket / "data", True, "neither an adapter nor a model"),
        (QWEN, bucket / "data/rows.csv", True, "is a file"),
        (QWEN, bucket.url, True, "neither an adapter nor a model"),
        (out, out, True, f"{out} overlaps"),
        (bucket / "absent", bucket / "new", False, "does not exist"),
    ):
        with pytest.raises(LoraBridgeError, match=cause):
            lora_bridge.convert(source, destination, force=force, **options)
    assert bucket.files("") == before
    lora_bridge.convert(QWEN, out, force=True, **options)
    assert bucket.files("out") == files(lora_bridge.convert(QWEN, tmp_path / "out", **options).path) | {
        "notes.txt": b"mine"
    }


@pytest.mark.parametrize("to", ["vllm", "megatron-bridge"])
def test_a_write_that_fails_at_any_file_is_never_read_and_can_be_repeated(to, bucket, tmp_path, monkeypatch):
    old, options = (
        QWEN.copy(tmp_path / "old", lora_alpha=1),
        {"to": to, "force": True, **release_for(to)},
    )
    count = len(files(lora_bridge.convert(old, tmp_path / "local", **options).path))
    put = bucket.storage.put_file
    owner = bucket.storage if bucket.storage.async_impl else type(bucket.storage)  # or each thread has its own
    for failing in range(count):
        out, sent = lora_bridge.convert(old, bucket / "out", **options).path, []

        def put_file(*paths, failing=failing, sent=sent):
            sent.append(paths)
            if len(sent) > failing:
                raise ConnectionResetError("https://host/?signature=secret")
            put(*paths)

        with monkeypatch.context() as patch, pytest.raises(LoraBridgeError, match="ConnectionResetError") as raised:
            patch.setattr(owner, "put_file", staticmethod(put_file))
            lora_bridge.convert(QWEN, out, model=QWEN.base, **options)
        assert "secret" not in str(raised.value)
        if lora_bridge.check(out, model=QWEN.base).ok:  # only the pointer to a whole step is missing
            assert failing == count - 1 and lora_bridge.diff(out, QWEN, model=QWEN.base).same


def test_a_run_is_watched(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "SETTLE_SECONDS", 0)
    with ExitStack() as running:
        server = running.enter_context(mock_servers.MockVllm(QWEN.base))
        route = Route.checked(server.url, "adapter", tmp_path / "shared", same_base=True, timeout=30)
        follower = running.enter_context(watch.Follower(bucket / "run", route, {}, {}))
        assert "does not exist yet" in str(*follower.poll())
        for step, alpha in ((9, 1), (10, 2), (10, 3)):
            bucket.upload(QWEN.copy(tmp_path / "step", lora_alpha=alpha), f"run/checkpoint-{step}")
            (push,) = follower.poll()
            assert push.version.startswith(f"step-{step}-") and not findings_of(push) and not list(follower.poll())
