"""Sums of adapters, and the choice of a rank and a subset, against the dense updates that PEFT merges."""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.storage.safetensors import SafetensorsFile
from tests.checkpoints import published_tensors, save_checkpoint
from tests.judges import peft_loader
from tests.judges.tiny_models import seeded
from tests.support import assert_same_update, case, release_for

QWEN = case("qwen3_moe-all")
SOURCES = [case(f"qwen3_moe-{name}") for name in ("all", "patterns", "gate_up", "all_linear")]


def trained_on(found, folder, step, factors="lora_"):
    """Another checkpoint of the same run. With `factors="lora_B"`, A was frozen."""
    moved = {k: v + 0.1 * seeded(f"{step}{k}", v.shape) if factors in k else v for k, v in found.tensors.items()}
    return found.copy(folder / f"step{step}", moved)


def dense_sum(folders, weights):
    total = {}
    for folder, weight in zip(folders, weights, strict=True):
        for name, update in peft_loader.updates(QWEN.base, folder, strict=False).items():
            total[name] = total.get(name, 0) + weight * update
    return total


@pytest.mark.stress
@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(SOURCES),
            st.sampled_from(["lora_", "lora_B"]),
            st.sampled_from(["peft", "megatron", "megatron-bridge"]),
            st.sampled_from([1.0, 0.25, -0.7, 3]),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_peft_loads_the_dense_weighted_sum(terms):
    with tempfile.TemporaryDirectory() as name:
        folder, weights = Path(name), [weight for *_, weight in terms]
        steps = [trained_on(found, folder, step, factors) for step, (found, factors, *_) in enumerate(terms)]
        sources = [
            lora_bridge.convert(own, f"{own}-out", to=term[2], **release_for(term[2])).path
            for own, term in zip(steps, terms, strict=True)
        ]
        done = lora_bridge.combine(sources, folder / "sum", to="peft", weights=weights, model=QWEN.base)
        assert done.kept == "same update"
        assert_same_update(peft_loader.updates(QWEN.base, done.path), dense_sum(steps, weights))


@pytest.mark.parametrize(("factors", "rank"), [("lora_", 9), ("lora_B", 3)])
def test_the_mean_is_at_the_sum_of_the_ranks_or_less_where_as_are_equal(factors, rank, tmp_path, cli):
    steps = [trained_on(QWEN, tmp_path, step, factors) for step in range(3)]
    done = cli("combine", *steps, "--into", tmp_path / "mean", "--to", "peft", "--json")
    assert json.loads(done.out)["config"]["r"] == rank
    assert_same_update(peft_loader.updates(QWEN.base, tmp_path / "mean"), dense_sum(steps, [1 / 3] * 3))
    lower = lora_bridge.combine(steps, to="peft", rank=2, lossy=True)
    assert (lower.kept, lower.config["r"]) == ("lossy", 2)


def test_a_small_difference_of_narrow_adapters_is_not_lost_to_rounding(tmp_path, cli):
    narrow = {key: value.bfloat16() for key, value in QWEN.tensors.items()}
    first = QWEN.copy(tmp_path / "first", narrow)
    second = QWEN.copy(tmp_path / "second", {key: value * (1 + 2**-6) for key, value in narrow.items()})
    assert (
        cli(
            "combine", first, second, "--into", tmp_path / "out", "--to", "peft", "--weight", -1.01, "--weight", 1
        ).status
        == 0
    )
    assert_same_update(peft_loader.updates(QWEN.base, tmp_path / "out"), dense_sum([first, second], [-1.01, 1]), 1e-3)


def test_bad_sums_are_refused_by_name(tmp_path):
    one, other = QWEN.copy(tmp_path / "one"), QWEN.copy(tmp_path / "other")
    for sources, options, message in [
        ([one, case("llama-all").copy(tmp_path / "llama")], {}, r"\(qwen3_moe\) and .*\(llama\) are for different"),
        ([one, other], {"weights": [1]}, "2 adapters and 1 weights"),
        ([one, other], {"weights": [1, float("nan")]}, "finite numbers"),
        ([one], {"weights": [0]}, "not all 0"),
        ([case("refused/llama-dora").copy(tmp_path / "dora")], {}, "DoRA"),
        ([one, other], {"into": other, "force": True}, "overlaps the input"),
    ]:
        with pytest.raises(LoraBridgeError, match=message):
            lora_bridge.combine(sources, to="peft", **options)


def test_the_spectrum_is_that_of_the_dense_updates(tmp_path, cli):
    source = QWEN.copy(tmp_path)
    found = {own["name"]: own for own in json.loads(cli("inspect", source, "--spectrum", "--json").out)["spectrum"]}
    for name in ("self_attn.k_proj", "mlp.experts.down_proj"):
        updates = [update.reshape(-1, *update.shape[-2:]) for key, update in QWEN.update.items() if name in key]
        squares = torch.linalg.svdvals(torch.cat(updates))[:, :3].square()
        kept = (squares.sum(0).cumsum(0) / squares.sum()).sqrt()
        assert found[name]["kept"] == pytest.approx(kept.tolist(), abs=1e-5)
        assert found[name]["error"][0] == pytest.approx(
            float((1 - squares[:, 0] / squares.sum(1)).max().sqrt()), abs=1e-5
        )
        assert f"{kept[1]:.1%}" in cli("inspect", source, "--spectrum").out


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("to", "options"), [("vllm", {}), ("peft", {}), ("megatron-bridge", {"tp": 2, "bridge_version": "0.8"})]
)
@pytest.mark.parametrize("bound", [0.05, 0.3, 0.6])
def test_max_error_takes_the_least_rank_that_meets_it(bound, to, options, tmp_path):
    steps = [trained_on(QWEN, tmp_path, step) for step in range(3)]
    source = lora_bridge.combine(steps, tmp_path / "mean", to="peft").path

    def converted(name, **more):
        done = lora_bridge.convert(source, tmp_path / name, to=to, lossy=True, **options, **more)
        rank = max(module["rank"] for module in lora_bridge.open_adapter(done.path).describe()["modules"])
        return rank, lora_bridge.diff(source, done.path).error

    rank, error = converted("least", max_error=bound)
    assert error <= bound < converted("lower", rank=rank - options.get("tp", 1))[1]


def test_max_error_needs_lossy():
    with pytest.raises(LoraBridgeError, match="needs lossy"):
        lora_bridge.convert(QWEN, to="peft", model=QWEN.base, max_error=0.1)


@pytest.mark.parametrize("to", ["peft", "megatron", "megatron-bridge"])
def test_include_and_ranges_mean_the_same_in_every_format(to, tmp_path):
    source = lora_bridge.convert(QWEN, tmp_path / "source", to=to, model=QWEN.base, **release_for(to)).path
    done = lora_bridge.convert(
        source, tmp_path / "out", to="peft", include=["k_proj", "layers.1-5.mlp", "typo"], exclude=["layers.0-0"]
    )
    expected = {name: own for name, own in QWEN.update.items() if ".1." in name and ("k_proj" in name or "mlp" in name)}
    assert_same_update(peft_loader.updates(QWEN.base, done.path), expected)
    share = sum(own.square().sum() for own in expected.values()) / sum(
        own.square().sum() for own in QWEN.update.values()
    )
    assert (done.kept, done.left_out) == ("lossy", pytest.approx(float((1 - share).sqrt()), rel=1e-4))
    assert 'include=["typo"] matches nothing' in done.notes


def test_a_layers_number_is_transformers_in_a_hybrid_checkpoint_too(tmp_path):
    found = case("qwen3_5_moe-all")
    source = lora_bridge.convert(
        found, tmp_path, to="megatron-bridge", model=found.base, bridge_version="0.8.0", tp=1
    ).path

    def kept(adapter):
        return lora_bridge.convert(adapter, to="peft", model=found.base, exclude=["layers.1"]).tensors.keys()

    assert kept(source) == kept(found)


def test_the_reads_grow_as_the_adapters_do(tmp_path, monkeypatch):
    found, load, reads = case("qwen3_moe-all"), SafetensorsFile.arrays, []
    torch.manual_seed(0)
    noise = ({key: torch.randn_like(value) for key, value in found.tensors.items()} for _ in range(20))
    steps = [found.copy(tmp_path / str(number), tensors) for number, tensors in enumerate(noise)]
    monkeypatch.setattr(SafetensorsFile, "arrays", lambda *arguments: reads.append(1) or load(*arguments))
    lora_bridge.combine(steps[:4], to="peft")
    for_four = len(reads)
    lora_bridge.combine(steps, to="peft")
    assert 0 < len(reads) - for_four <= 5 * for_four


def test_it_takes_the_flag_that_its_refusal_advises(cli, tmp_path):
    found = case("qwen3_5_moe-all_linear")
    base = save_checkpoint(tmp_path / "base", published_tensors(found), found.base)
    words = ["combine", found, found, "--into", tmp_path / "out", "--to", "sglang", "--model", base]
    assert "--merge-rest" in cli(*words).err
    assert cli(*words, "--merge-rest", tmp_path / "rest").status == 0
    assert lora_bridge.check(tmp_path / "out", consumer="sglang").verdict == "applied"
