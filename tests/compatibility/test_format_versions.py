"""Whatever a release wrote opens, whole, in this one."""

import pytest

import lora_bridge
from lora_bridge.conversion.marker import VERSION
from tests.fixtures.make_written import WRITTEN
from tests.judges import peft_loader
from tests.support import FIXTURES, assert_same_update, case, without


@pytest.mark.parametrize(("version", "folder"), [(v, folder) for v in range(1, VERSION + 1) for folder in WRITTEN[v]])
def test_it_gives_the_update_that_peft_computed(version, folder, tmp_path):
    name, options = WRITTEN[version][folder]
    found = case(name)
    adapter = lora_bridge.open_adapter(FIXTURES / "written" / f"v{version}" / folder, model=found.base)
    assert (adapter.format, adapter.notes) == (options["to"], [])
    lora_bridge.convert(adapter, tmp_path / "peft", to="peft")
    expected = without(found.update, r"\.experts\.") if "exclude" in options else found.update
    assert_same_update(peft_loader.updates(found.base, tmp_path / "peft"), expected)


def test_a_later_version_is_refused(tmp_path, cli):
    source = case("qwen3_moe-all").copy(tmp_path / "source", lora_bridge={"format": "peft", "version": VERSION + 1})
    done = cli("inspect", source)
    assert (done.status, "Upgrade lora-bridge" in done.err) == (1, True)


@pytest.mark.parametrize("folder", WRITTEN[1])
def test_raising_the_version_keeps_the_old_one_readable(folder, monkeypatch):
    monkeypatch.setattr("lora_bridge.conversion.marker.VERSION", VERSION + 1)
    found = case(WRITTEN[1][folder][0])
    assert lora_bridge.diff(found, FIXTURES / "written" / "v1" / folder, model=found.base).same


def test_the_marker_states_a_permutation_and_an_unknown_one_is_refused():
    found = case("llama4-all")
    done = lora_bridge.convert(found, to="vllm", model=found.base, include=["q_proj"])
    assert done.config["lora_bridge"]["permutation"] == "rotary-halves"
    later = done.config | {"lora_bridge": done.config["lora_bridge"] | {"permutation": "novel"}}
    with pytest.raises(lora_bridge.LoraBridgeError, match="unknown permutation 'novel'"):
        lora_bridge.open_adapter(done.tensors, later, model=found.base)
