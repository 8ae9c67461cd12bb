import subprocess
import sys

import pytest
import torch
import transformers

import lora_bridge
from lora_bridge import LoraBridgeError
from tests.checkpoints import load_checkpoint, published_tensors, save_checkpoint
from tests.judges import peft_loader, ranks, tiny_models
from tests.support import LATEST, assert_identical, case, cases, files, read_json, without

QWEN = case("qwen3_moe-all")


@pytest.fixture
def base(tmp_path):
    return save_checkpoint(tmp_path / "base", published_tensors(QWEN, torch.bfloat16), QWEN.base)


@pytest.mark.sweep
@pytest.mark.parametrize("saved", ["by transformers", "stacked"])
@pytest.mark.parametrize(
    "found", [*cases(f"*-all-{LATEST}"), case("qwen3_moe-embeddings"), case("mixtral-router")], ids=str
)
def test_the_merged_checkpoint_loads_and_matches_pefts_merge(found, saved, tmp_path):
    model = tiny_models.build(found.base)
    if saved == "stacked":
        save_checkpoint(tmp_path / "base", published_tensors(found), found.base)
    else:
        model.save_pretrained(tmp_path / "base", max_shard_size="30KB")
    done = lora_bridge.merge(found, tmp_path / "out", model=tmp_path / "base")
    kind = getattr(transformers, read_json(found.base / "config.json")["architectures"][0])
    loaded, report = kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    expected = peft_loader.load(model, found.folder, strict=False).merge_and_unload()
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=1e-6, rtol=1e-5)
    assert done.lost < 1e-5


def test_all_else_is_copied_byte_for_byte(tmp_path):
    tensors = published_tensors(QWEN, torch.bfloat16, stacked=False)
    tensors |= {"mtp.layers.0.self_attn.q_proj.weight": torch.rand(32, 24), "model.layers.2.mlp.x": torch.arange(3)}
    base = save_checkpoint(tmp_path / "base", tensors, QWEN.base)
    (base / "tokenizer.json").write_bytes(b"\xff anything")
    (base / "pytorch_model.bin").write_bytes(b"unmerged")
    before = files(base)
    done = lora_bridge.merge(case("qwen3_moe-down"), tmp_path / "out", model=base)
    after = files(tmp_path / "out")
    assert files(base) == before
    del after["lora_bridge_merges.json"]
    assert after.keys() == before.keys() - {"pytorch_model.bin"}
    assert "pytorch_model.bin" in done.notes[0]
    for name, data in after.items():
        same = 8 + int.from_bytes(data[:8], "little") if name.endswith(".safetensors") else None
        assert data[:same] == before[name][:same]
    assert_identical(without(load_checkpoint(tmp_path / "out"), "down_proj"), without(tensors, "down_proj"))
    assert (done.merged, done.copied) == (8, len(tensors) - 8)


def test_to_the_nearest_it_rounds_once_and_reports_the_loss(base, tmp_path):
    done = lora_bridge.merge(QWEN, tmp_path / "out", model=base, rounding="nearest")
    before, after, update = load_checkpoint(base), load_checkpoint(tmp_path / "out"), QWEN.update
    once = torch.cat([((before[name] + delta).bfloat16() == after[name]).flatten() for name, delta in update.items()])
    twice = torch.cat([(before[name] + delta.bfloat16() == after[name]).flatten() for name, delta in update.items()])
    assert once.float().mean() > 0.999 > twice.float().mean()
    error = torch.cat([(after[name].float() - before[name] - delta).flatten() for name, delta in update.items()])
    assert done.lost == pytest.approx(
        float(error.norm() / torch.cat([d.flatten() for d in update.values()]).norm()), rel=1e-3
    )


def test_the_bytes_depend_on_no_format_topology_thread_count_or_tile_size(tmp_path, monkeypatch):
    base = save_checkpoint(tmp_path / "base", published_tensors(QWEN), QWEN.base)  # float32 hides nothing
    expected = files(lora_bridge.merge(QWEN, tmp_path / "expected", model=base).path)
    formats = [("megatron", {"tp": 2, "ep": 2, "etp": 2}), ("verl", {"tp": 2}), ("vllm", {"rank": 16})]
    for threads, (to, options) in enumerate(formats, 1):
        source = lora_bridge.convert(QWEN, tmp_path / to, to=to, model=base, **options).path
        monkeypatch.setattr("lora_bridge.weights.update.TILE_ELEMENTS", 50 * threads)
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            assert (
                files(lora_bridge.merge(source, tmp_path / f"{to}-merged", model=base, jobs=2 * threads - 1).path)
                == expected
            )
        finally:
            torch.set_num_threads(before)


@pytest.mark.stress
def test_torchrun_shares_out_the_files(base, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ranks.LOOPBACK)
    command = [*ranks.torchrun(2), "-m", "lora_bridge", "merge", QWEN, tmp_path / "out", "--model", base]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.count("wrote")) == (0, 1), done.stderr
    assert files(tmp_path / "out") == files(lora_bridge.merge(QWEN, tmp_path / "alone", model=base).path)


def test_one_ranks_failure_stops_all_and_writes_nothing(tmp_path):
    tensors = published_tensors(QWEN)
    next(value for index, (key, value) in enumerate(tensors.items()) if index % 2 and key in QWEN.update).fill_(
        torch.inf
    )
    base = save_checkpoint(tmp_path / "base", tensors, QWEN.base, files=2)

    def run():
        with pytest.raises(LoraBridgeError, match=r"(?s)not finite.*rank 1 of 2"):
            lora_bridge.merge(QWEN, tmp_path / "out", model=base, group=torch.distributed.group.WORLD)

    ranks.launch(run, 2, timeout=60)
    assert list(tmp_path.iterdir()) == [base]


def test_several_adapters_are_summed_by_the_fold(tmp_path):
    zeros = {key: value * 0 for key, value in published_tensors(QWEN).items()}
    base = save_checkpoint(tmp_path / "base", zeros, QWEN.base)
    sources = [QWEN.copy(tmp_path / f"adapter{alpha}", lora_alpha=alpha) for alpha in (1, 1000, 0.3, -997)]
    a, b, c, d, together = (
        load_checkpoint(lora_bridge.merge(source, tmp_path / f"out{index}", model=base).path)
        for index, source in enumerate([*sources, sources])
    )
    assert all(torch.equal(together[key], (a[key] + b[key]) + (c[key] + d[key])) for key in zeros)
    assert not all(torch.equal(together[key], a[key] + b[key] + c[key] + d[key]) for key in zeros)


@pytest.mark.parametrize(
    ("found", "change", "fields", "message"),
    [
        (QWEN, dict, {"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
        (QWEN, lambda tensors: without(tensors, r"1\.self_attn\.k_proj"), {}, r"layers\.1\.self_attn\.k_proj, which"),
        (
            QWEN,
            lambda ts: {k: v.mT.contiguous() if "down" in k else v for k, v in ts.items()},
            {},
            "mixes orientations",
        ),
        (QWEN, lambda ts: {k: v.char() if "o_proj" in k else v for k, v in ts.items()}, {}, r"o_proj.weight is int8"),
    ],
)
def test_refusals(found, change, fields, message, tmp_path):
    base = save_checkpoint(tmp_path / "base", change(published_tensors(found)), found.base, **fields)
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.merge(found, tmp_path / "out", model=base)
    assert list(tmp_path.iterdir()) == [base]
