"""`kept` and `error` describe the whole source, as `diff` would."""

import json
import math

import pytest
import torch

import lora_bridge
from tests.judges import tiny_models
from tests.support import FIXTURES, case, copy_tree, release_for

LLAMA, QWEN = case("llama-all"), case("qwen3_moe-all")
SEPARATE = case("qwen3_moe-per_expert-peft0.18.1-tf4.57.6")


def opened(tensors, found=LLAMA, config=None):
    return lora_bridge.open_adapter(tensors, config or found.config, model=found.base)


def share(update, part):
    """Of the norm of PEFT's own merge."""
    return math.sqrt(sum(part(name, delta).square().sum() for name, delta in update.items())) / math.hypot(
        *(delta.norm() for delta in update.values())
    )


@pytest.mark.parametrize("through", [None, "megatron", "megatron-bridge"])
@pytest.mark.parametrize(
    ("found", "pattern", "part"),
    [
        (case("qwen3_moe-all_linear"), "mlp.gate", lambda name, delta: delta * ("mlp.gate." in name)),
        (QWEN, "k_proj", lambda name, delta: delta * ("k_proj" in name)),
        (QWEN, "experts", lambda name, delta: delta * ("experts" in name)),
        (QWEN, "layers.1", lambda name, delta: delta * ("layers.1" in name)),
        (QWEN, "up_proj", lambda name, delta: delta[:, 10:] if "gate_up" in name else delta * 0),
    ],
    ids=["router", "k_proj", "experts", "layer", "half of a fused pair"],
)
def test_an_exclusion_is_lossy_by_its_share_of_the_norm(found, pattern, part, through, tmp_path):
    source = (
        lora_bridge.convert(found, tmp_path / "in", to=through, model=found.base, **release_for(through)).path
        if through
        else found
    )
    done = lora_bridge.convert(source, tmp_path / "out", to="peft", model=found.base, exclude=[pattern])
    assert (done.kept, done.error) == (
        "lossy",
        pytest.approx(lora_bridge.diff(source, done.path, model=found.base).error),
    )
    assert done.left_out == pytest.approx(share(found.update, part), rel=1e-4)


def test_the_summary_gives_the_share_in_percent(tmp_path, cli):
    expected = share(SEPARATE.update, lambda name, delta: delta[2] if "experts" in name else delta * 0)
    words = ("convert", SEPARATE.copy(tmp_path / "in"), tmp_path / "out", "--to", "megatron", "--exclude", "experts.2")
    kept = cli(*words).out.splitlines()[1]
    assert kept.startswith("kept: lossy") and f"{100 * expected:.3g}% of the update's norm" in kept
    assert json.loads(cli(*words, "--force", "--json").out)["left_out"] == pytest.approx(expected, rel=1e-4)


def test_leaving_out_nothing_or_zeros_loses_nothing(tmp_path):
    done = lora_bridge.convert(LLAMA, to="peft", model=LLAMA.base, exclude=["visual"])
    assert (done.kept, done.error, done.notes) == ("bit-exact", 0, ('exclude=["visual"] matches nothing',))
    untrained = {key: value * ("k_proj.lora_B" not in key) for key, value in LLAMA.tensors.items()}
    done = lora_bridge.convert(LLAMA.copy(tmp_path, untrained), to="peft", exclude=["k_proj"])
    assert (done.kept, done.error, done.left_out) == ("same update", 0, 0)


def test_a_tower_is_measured_and_what_cannot_be_is_said_to_be(tmp_path):
    vision = case("refused/*-vision")
    norms = {
        key: (vision.tensors[key.replace("_A", "_B")] @ a).norm() for key, a in vision.tensors.items() if "_A" in key
    }
    expected = math.hypot(*(n for key, n in norms.items() if "visual" in key)) / math.hypot(*norms.values())
    done = lora_bridge.convert(vision, to="vllm", model=vision.base, exclude=["visual"])
    assert (done.kept, done.left_out) == ("lossy", pytest.approx(expected, rel=1e-4))
    saved = case("refused/llama-modules_to_save")
    poisoned = LLAMA.copy(tmp_path, {k: v * torch.nan if "o_proj" in k else v for k, v in LLAMA.tensors.items()})
    for source, pattern in ((saved, "lm_head"), (poisoned, "o_proj")):
        done = lora_bridge.convert(source, to="vllm", model=saved.base, exclude=[pattern])
        assert (done.kept, "cannot be measured" in done.notes[-1]) == ("lossy", True)


@pytest.mark.parametrize("wishes", [{"rank": 2, "lossy": True}, {"dtype": "bf16"}, {"alpha": 7}], ids=str)
@pytest.mark.parametrize(
    ("name", "to"), [("llama-all", "megatron-bridge"), ("qwen3_moe-all", "peft"), ("qwen3_5_vl-all", "sglang")]
)
def test_the_error_is_that_of_the_worst_module_as_diff_finds_it(name, to, wishes, tmp_path):
    found = case(name)
    kept = {key: value for key, value in found.tensors.items() if not any(f"in_proj_{p}." in key for p in "ab")}
    source = opened({key: value * (0.02 if "k_proj.lora_B" in key else 1) for key, value in kept.items()}, found)
    done = lora_bridge.convert(source, tmp_path / "out", to=to, **wishes)
    assert 0 < done.error == pytest.approx(lora_bridge.diff(source, done.path, model=found.base).error, rel=1e-6)


@pytest.mark.parametrize("alpha", [100, 300, 500, 700, 900])
def test_same_update_is_said_only_when_diff_agrees(alpha):
    """A large alpha pushes a small fp16 B among the subnormal numbers."""
    key = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    a, b = tiny_models.seeded("a", (4, 32)).half(), (tiny_models.seeded("b", (24, 4)) * 3e-3).half()
    source = opened({key.format("A"): a, key.format("B"): b}, config={"r": 4, "lora_alpha": 4})
    done = lora_bridge.convert(source, to="vllm", alpha=alpha)
    same = lora_bridge.diff(source, opened(done.tensors, config=done.config)).same
    assert (done.kept, same) == (("same update", True) if alpha < 800 else ("lossy", False))


def test_what_reading_changes_is_not_called_bit_exact():
    one_dead_column = {k: v * torch.arange(v.shape[1]).bool() if "lora_B" in k else v for k, v in LLAMA.tensors.items()}
    done = lora_bridge.convert(opened(one_dead_column), to="peft")
    assert (done.config["r"], done.kept, done.changes) == (LLAMA.config["r"] - 1, "same update", ("trimmed",))
    some = case("qwen3_moe-some_experts-peft0.18.1-tf4.57.6")
    assert "filled with zeros" in lora_bridge.convert(some, to="megatron", model=some.base).changes


@pytest.mark.sweep
@pytest.mark.parametrize("rank", [None, 10, 17])
@pytest.mark.parametrize("to", ["peft", "megatron", "megatron-bridge", "sglang"])
@pytest.mark.parametrize("found", [LLAMA, QWEN, SEPARATE, case("qwen3_moe-bf16")], ids=str)
def test_at_tolerance_0_a_padded_or_fused_copy_is_the_same(found, to, rank, tmp_path):
    layout = {"tp": 1} if to == "megatron-bridge" else {}
    lora_bridge.convert(found, tmp_path, to=to, model=found.base, rank=rank, **release_for(to), **layout)
    assert lora_bridge.diff(found, tmp_path, model=found.base, tolerance=0).error == 0


def test_at_tolerance_0_the_order_and_signs_of_terms_do_not_matter():
    flipped = {key: -value.flip(int("lora_B" in key)) for key, value in LLAMA.tensors.items()}
    assert lora_bridge.diff(opened(LLAMA.tensors), opened(flipped), tolerance=0).same


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_at_tolerance_0_one_changed_bit_is_a_difference(dtype):
    tensors = {key: value.to(dtype) for key, value in QWEN.tensors.items()}
    padded = lora_bridge.convert(opened(tensors, QWEN), to="vllm", rank=8)
    for index, key in enumerate(tensors):
        changed = tensors[key].clone()
        changed.view(-1).view(torch.uint8)[index * dtype.itemsize] ^= 1
        found = lora_bridge.diff(
            opened(padded.tensors, QWEN, padded.config), opened(tensors | {key: changed}, QWEN), tolerance=0
        )
        assert found.modules and found.error < torch.finfo(dtype).eps, key


@pytest.mark.parametrize(
    ("old", "new", "note"),
    [(r"experts\.1\.", "experts.3.", "expert 1 of"), (r"layers\.0\.", "layers.1.", "layers.0.")],
    ids=["expert", "layer"],
)
def test_check_notes_trained_factors_that_are_repeated(old, new, note):
    assert lora_bridge.check(opened(SEPARATE.tensors, SEPARATE)).notes == ()
    copies = {key: SEPARATE.tensors[key.replace(new, old.replace("\\", ""))] for key in SEPARATE.tensors if new in key}
    (found,) = lora_bridge.check(opened(SEPARATE.tensors | copies, SEPARATE)).notes
    assert note in found and "identical factors" in found


def test_a_bridge_ranks_file_that_was_copied_over_anothers(tmp_path):
    folder = copy_tree(FIXTURES / "bridge" / "per_expert_tp2_ep2_pp2", tmp_path / "run")
    by_size = {}
    for path in sorted(folder.rglob("*.distcp")):
        by_size.setdefault(path.stat().st_size, []).append(path)
    first, second, *_ = next(paths for size, paths in by_size.items() if size and len(paths) > 1)
    second.write_bytes(first.read_bytes())
    with pytest.raises(lora_bridge.LoraBridgeError, match="copied over the other"):
        lora_bridge.open_adapter(folder, model=QWEN.base)
