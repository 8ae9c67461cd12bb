"""ART's own modules, loader and converters as the judges."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.common import versions as releases
from tests.judges import art_backend, art_modules, peft_loader, ranks
from tests.support import CONFIG, WEIGHTS, assert_identical, assert_same_update, case, read_json, save_adapter, without

# Before the ranks fork, since the judge of ART's backend then mocks whatever has not been imported.
for name in ("lora", "weights.merge", "model_support.handlers.qwen3_5", "model_support.handlers.qwen3_moe"):
    art_modules.art(name)

QWEN, HYBRID, DENSE = case("qwen3_moe-all"), case("qwen3_5_moe_vl-all"), case("qwen3-all")
NOT_IN_ART = ["in_proj_[ab]", "shared_expert"]
RANK, ALPHA = QWEN.config["r"], QWEN.config["lora_alpha"]


def art_config(found):
    return found.config | read_json(found.base / "config.json").get("text_config", {})


def trainable(found):
    return without(found.tensors, r"in_proj_[ab]\.|shared_expert")


def as_art_converts_it(found):
    if found is HYBRID:
        return art_modules.handler(found.base).from_vllm_lora_tensors(
            trainable(found), adapter_config=art_config(found)
        )
    return art_modules.handler(found.base).to_vllm_lora_tensors(found.tensors, adapter_config=found.config)[0]


def saved_by_art(found, folder, tensors, **layout):
    def write():
        modules = art_modules.build(found.base, RANK, ALPHA, **layout)
        art_modules.load(modules, tensors)
        art_modules.save(modules, folder)

    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(found.config | {"base_model_name_or_path": str(found.base)}))
    ranks.launch(write, max(layout.get("tp", 1), layout.get("ep", 1) * layout.get("etp", 1)))
    return folder


def started_from(run, found):
    """What ART's backend gives its trainer."""
    folder = ranks.launch(art_backend.start_of, 1, run)[0]
    return art_modules.read_folder(folder, art_modules.handler(found.base))


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "ep": 2, "pp": 2}], ids=str)
@pytest.mark.parametrize("found", [QWEN, HYBRID], ids=str)
def test_the_backend_starts_from_what_we_write_by_default(found, layout, tmp_path):
    start = art_backend.first_step(tmp_path)
    lora_bridge.convert(found, start, to="art", model=found.base, alpha=ALPHA, exclude=NOT_IN_ART, **layout)
    assert_identical(started_from(tmp_path, found), as_art_converts_it(found))


def test_modules_that_the_adapter_lacks_do_nothing_and_can_learn(tmp_path):
    found = case("qwen3_moe-down")
    lora_bridge.convert(found, art_backend.first_step(tmp_path), to="art", model=found.base)
    tensors = started_from(tmp_path, found)
    assert tensors.keys() == as_art_converts_it(QWEN).keys()
    assert all(value.any(1).all() for key, value in tensors.items() if "lora_A" in key)
    assert {key.split(".")[-3] for key, value in tensors.items() if "lora_B" in key and value.any()} == {"down_proj"}


@pytest.mark.parametrize(
    ("found", "layout"),
    [
        (QWEN, {"tp": 2, "ep": 2}),
        (QWEN, {"tp": 2, "ep": 2, "etp": 2}),
        (HYBRID, {"tp": 2, "ep": 2}),
        (DENSE, {"tp": 2}),
    ],
    ids=str,
)
def test_we_read_arts_shards_and_write_the_same(found, layout, tmp_path):
    theirs = saved_by_art(found, tmp_path / "theirs", as_art_converts_it(found), **layout)
    assert_identical(lora_bridge.convert(theirs, to="peft").tensors, trainable(found))
    if found is HYBRID:  # our shards have an expert's gate and up apart
        return
    lora_bridge.convert(found, tmp_path / "ours", to="megatron", model=found.base, **layout)
    for path in theirs.glob("adapter_m*"):
        if path.suffix == ".json":
            assert read_json(tmp_path / "ours" / path.name) == read_json(path)
        else:
            assert_identical(load_file(tmp_path / "ours" / path.name), load_file(path))


def in_the_order_of_two_ranks(tensors):
    """Each of two expert TP ranks trains [gate slice; up slice] of a fused B, which ART cuts into halves."""
    fused = {key: value for key, value in tensors.items() if "gate_up_proj.lora_B" in key}
    return tensors | {key: value.unflatten(0, (2, 2, -1)).transpose(0, 1).flatten(0, 2) for key, value in fused.items()}


def test_a_fused_gate_up_at_expert_tp_follows_the_base_weights_order(tmp_path):
    tensors = in_the_order_of_two_ranks(as_art_converts_it(HYBRID))
    theirs = saved_by_art(HYBRID, tmp_path / "theirs", tensors, tp=2, etp=2)
    assert_identical(lora_bridge.convert(theirs, to="peft").tensors, trainable(HYBRID))
    with pytest.raises(LoraBridgeError, match="wrong rows"):
        lora_bridge.convert(theirs, tmp_path / "ours", to="art", tp=2, etp=2)


@pytest.mark.parametrize("tp", [4, 1])
def test_one_expert_on_each_rank(tp, tmp_path):
    """ART then leaves the number out of the key, and saves only the ranks of one data-parallel replica."""
    whole = as_art_converts_it(QWEN)

    def write():
        own = f".experts.{torch.distributed.get_rank()}."
        modules = art_modules.build(QWEN.base, RANK, ALPHA, tp=tp, ep=4)
        modules = torch.nn.ModuleList(module for module in modules if "Experts" in type(module).__name__)
        art_modules.load(modules, {key.replace(own, ".experts.{expert}."): value for key, value in whole.items()})
        art_modules.save(modules, tmp_path)

    (tmp_path / CONFIG).write_text(json.dumps(QWEN.config))
    ranks.launch(write, 4)
    if tp == 4:
        assert_identical(
            lora_bridge.convert(tmp_path, to="peft", model=QWEN.base).tensors, without(QWEN.tensors, "attn")
        )
    else:
        with pytest.raises(LoraBridgeError, match="do not cover the model's 4 experts"):
            lora_bridge.open_adapter(tmp_path, model=QWEN.base)


def test_arts_export(tmp_path):
    settings = art_config(HYBRID) | {"target_parameters": None, "peft_version": "0.18.1"}
    tensors, config = art_modules.handler(HYBRID.base).to_vllm_lora_tensors(
        as_art_converts_it(HYBRID), adapter_config=settings
    )
    source = save_adapter(tmp_path, tensors, config, HYBRID.base)
    assert_identical(lora_bridge.convert(source, to="peft").tensors, trainable(HYBRID))
    assert lora_bridge.check(source, consumer="peft").verdict == "refused"
    with pytest.raises(ValueError, match="not supported"):
        peft_loader.load(HYBRID.base, source)


@pytest.mark.parametrize(("found", "etp"), [(QWEN, 1), (QWEN, 2), (HYBRID, 1), (HYBRID, 2)], ids=str)
def test_live_modules_get_what_arts_loader_gives_and_give_it_back(found, etp, tmp_path):
    adapter = lora_bridge.open_adapter(found, model=found.base, exclude=NOT_IN_ART)
    whole = {key: v * (32 / ALPHA) ** -("lora_B" in key) for key, v in as_art_converts_it(found).items()}
    whole = in_the_order_of_two_ranks(whole) if etp > 1 else whole

    def run():
        modules = art_modules.build(found.base, RANK, 32, tp=2, ep=2 // etp, etp=etp)
        assert lora_bridge.load_into_megatron(modules, adapter).unfilled == ()
        ours = {key: value.clone() for key, value in modules.state_dict().items()}
        if gathered := lora_bridge.from_megatron(modules):
            lora_bridge.convert(gathered, tmp_path / "back", to="peft")
        art_modules.load(modules, whole)
        torch.testing.assert_close(ours, dict(modules.state_dict()))

    ranks.launch(run, 2)
    expected = without(found.update, r"in_proj_[ab]\.|shared_expert")
    assert_same_update(peft_loader.updates(found.base, tmp_path / "back"), expected)


def art_outcome(found, folder, **stated):
    """What ART's trainer, with its alpha of 32, makes of a folder."""

    def run():
        modules = art_modules.build(found.base, RANK, 32)
        run = Path(tempfile.mkdtemp(dir=folder.parent))
        shutil.copytree(folder, art_backend.first_step(run))
        if art_backend.start_of(run) is None:
            return "refused" if any(folder.glob("*.bin")) else "dropped"
        try:
            tensors = art_modules.read_folder(folder, art_modules.handler(found.base))
            art_modules.load(modules, tensors)
        except (KeyError, ValueError, RuntimeError, OSError):
            return "refused"
        meant = lora_bridge.open_adapter(folder, model=found.base, **stated)
        if not lora_bridge.diff(lora_bridge.from_megatron(modules, model=found.base), meant).same:
            used = {key for module in art_modules.loras(modules) for key in module.sharded_lora_state_dict()}
            return "misread" if used == tensors.keys() else "dropped"
        return "applied"

    return ranks.launch(run, 1)[0]


def test_the_verdict_for_art_is_what_art_does(tmp_path):
    def converted(name, found, **options):
        return lora_bridge.convert(found.copy(tmp_path / f"{name}-source"), tmp_path / name, **options).path

    settings = art_config(HYBRID) | {"lora_alpha": 32}
    folders = [
        (QWEN, converted("art", QWEN, to="art", tp=2), "applied"),
        (QWEN, converted("filled", case("qwen3_moe-down"), to="art"), "applied"),
        (QWEN, converted("shards", QWEN, to="megatron", alpha=32), "dropped"),
        (QWEN, converted("alpha", QWEN, to="vllm"), "misread"),
        (QWEN, converted("partial", case("qwen3_moe-down"), to="vllm", alpha=32), "refused"),
        (QWEN, converted("serving", QWEN, to="vllm", alpha=32), "applied"),
        (QWEN, QWEN.copy(tmp_path / "fused", lora_alpha=32), "refused"),
        (HYBRID, HYBRID.copy(tmp_path / "more", **settings), "dropped"),
        (HYBRID, HYBRID.copy(tmp_path / "just so", trainable(HYBRID), **settings), "applied"),
    ]
    for found, folder, expected in folders:
        assert lora_bridge.check(folder, consumer="art").verdict == art_outcome(found, folder) == expected, folder.name


@pytest.mark.sweep
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("fields", "stated"),
    [
        ({"lora_alpha": None}, {"source_alpha": 32}),
        ({"lora_alpha": 7}, {"source_alpha": 32}),
        ({}, {"source_alpha": 7}),
        ({"use_rslora": True}, {}),
        ({"peft_type": None, "target_modules": None, "bias": None}, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("to", ["art", "vllm", "a .bin"])
def test_the_verdict_for_art_on_other_configs_and_files(to, fields, stated, encoding, tmp_path):
    done = lora_bridge.convert(QWEN, tmp_path, to="art" if to == "art" else "vllm", alpha=32, model=QWEN.base)
    (tmp_path / "adapter_config.json").write_bytes(json.dumps(done.config | fields).encode(encoding))
    if to == "a .bin":
        torch.save(load_file(tmp_path / WEIGHTS), tmp_path / "adapter_model.bin")
        (tmp_path / WEIGHTS).unlink()
    verdict = lora_bridge.check(tmp_path, consumer="art", model=QWEN.base, **stated).verdict
    assert verdict == art_outcome(QWEN, tmp_path, **stated)


def test_what_art_cannot_train_is_refused(tmp_path):
    with pytest.raises(LoraBridgeError, match=r'exclude=\["linear_attn\.in_proj_b"\]'):
        lora_bridge.convert(HYBRID, tmp_path / "out", to="art", model=HYBRID.base)
    with pytest.raises(LoraBridgeError, match="no handler for mixtral"):
        lora_bridge.convert(case("mixtral-all"), tmp_path / "out", to="art", model=case("mixtral-all").base)
    assert not (tmp_path / "out" / WEIGHTS).exists()


@pytest.mark.parametrize(("release", "verdict"), [(None, "applied"), ("0.5.21", "unproved"), ("0.5.23", "applied")])
def test_every_release_gets_one_file_and_only_those_that_run_apply_it(release, verdict, tmp_path):
    lora_bridge.convert(QWEN, tmp_path, to="art", model=QWEN.base, art_version=release)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == [WEIGHTS]
    assert lora_bridge.check(tmp_path, consumer="art", art_version=release).verdict == verdict


def test_with_no_art_installed_it_is_the_newest_unless_an_older_one_would_drop_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(releases, "installed_version", lambda _: None)
    assert "ART 0.5.23" in lora_bridge.convert(QWEN, tmp_path / "plain", to="art", model=QWEN.base).next_step
    shared = lora_bridge.open_adapter(HYBRID, model=HYBRID.base, exclude=["in_proj_[ab]"])
    with pytest.raises(LoraBridgeError, match=r"(?s)shared experts.*art_version.*0\.5\.18"):
        lora_bridge.convert(shared, tmp_path / "out", to="art")
    done = lora_bridge.convert(shared, tmp_path / "out", to="art", art_version="0.5.23")
    assert lora_bridge.check(done.path, consumer="art").verdict == "unproved"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3_moe-all", {"art_version": "0.5.17"}, "oldest known release is 0.5.18"),
        ("gpt_oss-all", {"art_version": "0.5.20"}, "loses rows"),
        ("qwen3_moe-all_linear", {"art_version": "0.5.23"}, "cannot apply layers.0.mlp.gate"),
        ("qwen3_5_moe-all", {"art_version": "0.5.23"}, "cannot apply layers.0.linear_attn.in_proj_b"),
        ("qwen3_5_moe-all", {}, "shared_expert.gate_proj: its trainer has no LoRA module there before 0.5.20"),
        ("gpt_oss-all", {}, 'art_version="0.5.23"'),
        ("mixtral-all", {"art_version": "0.5.23"}, "ART 0.5.23 has no handler for mixtral"),
    ],
    ids=str,
)
def test_what_a_release_cannot_take_is_refused(name, options, message, tmp_path):
    with pytest.raises(LoraBridgeError, match=message):
        lora_bridge.convert(case(name), tmp_path / "out", to="art", model=case(name).base, **options)


@pytest.mark.parametrize("saved_as", ["0.5.23", "0.5.18", "0.5.18, as shards"])
def test_a_step_is_read_at_the_backends_alpha_and_not_at_that_of_the_config_it_copied(saved_as, tmp_path):
    """An imitation of a model's folder."""
    step, trained = tmp_path / "run" / "checkpoints" / "0003", DENSE.copy(tmp_path / "trained", lora_alpha=32)
    step.parent.mkdir(parents=True)
    if "shards" in saved_as:
        saved_by_art(DENSE, step, as_art_converts_it(DENSE), tp=2)
    else:
        DENSE.copy(step, **{"art_lora_format": "vllm"} if saved_as == "0.5.23" else {})
    if saved_as != "0.5.23":
        assert not lora_bridge.diff(tmp_path / "run", trained).same  # as from ART's other backends
        (tmp_path / "run" / "optimizer_states_rl").mkdir()
    assert lora_bridge.diff(tmp_path / "run", trained).same


def test_a_file_that_either_of_arts_trainers_may_have_made_needs_its_alpha_stated(tmp_path):
    saved = DENSE.copy(tmp_path, art_lora_format="vllm")
    with pytest.raises(LoraBridgeError, match="source_alpha=32"):
        lora_bridge.open_adapter(saved)
    assert_identical(lora_bridge.convert(saved, to="peft", source_alpha=ALPHA).tensors, DENSE.tensors)


@pytest.mark.parametrize("saved_as", ["vllm", "art-trainer-rank-v1"])
def test_its_config_means_the_same_wherever_the_tensors_are(saved_as, tmp_path):
    """An imitation: PEFT's tensors, with gated queries, under ART's config."""
    tensors = without(trainable(HYBRID), "experts")
    saved = HYBRID.copy(tmp_path / "saved", tensors, art_lora_format=saved_as, use_rslora=True, lora_alpha=32)
    config, plain = read_json(saved / CONFIG), HYBRID.copy(tmp_path / "plain", tensors, lora_alpha=32)
    expected = lora_bridge.convert(saved, to="peft")
    assert lora_bridge.diff(saved, plain).same == (saved_as == "vllm")
    torch.save(tensors, saved / "adapter_model.bin")
    (saved / WEIGHTS).unlink()
    for arguments in ((tensors, config), (plain, config), (saved,)):
        found = lora_bridge.convert(lora_bridge.open_adapter(*arguments), to="peft")
        assert_identical(found.tensors, expected.tensors)
        assert found.config == expected.config
    assert_identical(lora_bridge.megatron_to_peft(tensors, config)[0], expected.tensors)
    with pytest.raises(LoraBridgeError, match="which is not known"):
        lora_bridge.open_adapter(tensors, config | {"art_lora_format": "v9"})
