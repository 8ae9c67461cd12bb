"""`verify` against imitations of the servers. The real ones are in tests/tools/vllm and tests/tools/sglang."""

import json
import re
import shutil
import sys

import pytest
import torch

import lora_bridge
from lora_bridge import LoraBridgeError
from lora_bridge.operations.verify.probes import Probes
from lora_bridge.servers.server import Server
from tests.judges import peft_loader, tiny_models
from tests.mock_servers import MockVllm
from tests.servers.conftest import QWEN
from tests.support import WEIGHTS, case, edit_json

IDS = torch.tensor(tiny_models.TOKENS)
QKV, OUT, EXPERTS = "self_attn.q_proj + self_attn.k_proj + self_attn.v_proj", "self_attn.o_proj", "mlp.experts"


def trainers(base, folder):
    def logprobs(model):
        return tiny_models.logits(model)[:, :-1].log_softmax(-1).gather(-1, IDS[:, 1:, None])[..., 0]

    bare = tiny_models.build(base)
    adapted = peft_loader.load(bare, folder, strict=False)  # an older PEFT warns of the fields that it lacks
    return {"input_ids": IDS, "logprobs": logprobs(adapted), "base_logprobs": logprobs(bare)}


@pytest.mark.stress
@pytest.mark.parametrize(
    ("reference", "server"), [("peft", "vllm"), ("trainer", "vllm"), ("a fresh copy", "sglang")], indirect=["server"]
)
def test_the_right_adapter_passes_and_a_stale_one_and_another_scale_fail(reference, server, base, save, shared):
    def verify(folder):
        against = {"peft": "peft", "trainer": trainers(base, folder)}.get(reference)
        return lora_bridge.verify(folder, server.url, against=against, through=None if against else shared)

    version = lora_bridge.push(save(), server.url, through=shared).version
    found = verify(save())
    assert found and (found.verdict, found.version) == ("applied", version)
    assert found.k3 < 1e-10 and found.bare_k3 < 1e-10 and found.largest_gap < 1e-4 < 0.1 < found.effect
    for other in (save("next", times=1.002), save("scaled", lora_alpha=10)):
        found = verify(other)
        assert (bool(found), found.verdict) == (False, "different")
        assert found.gap > found.tolerance and found.k3 > 1000 * found.bare_k3


def drop(server, pattern):
    """As after a restart with other flags, where the pushed folder is given on the command line."""
    server.drops = pattern
    server.hold("adapter", server.folders["adapter"])


@pytest.mark.stress
def test_with_no_flag_it_names_the_cause(server, save, shared, cli):
    def verify(folder):
        done = cli("verify", folder, server.url)
        return done.status, done.out

    lora_bridge.push(save("run/checkpoint-1"), server.url, through=shared)
    assert verify(save())[0] == 0
    turned = QWEN.copy(shared.with_name("turned"), {key: value.flip(0) for key, value in QWEN.tensors.items()})
    edit_json(turned / "adapter_config.json", base_model_name_or_path=server.base)
    for folder, cause in ((turned, "step-1-.*another step"), (save(lora_alpha=10), "0.5 times its scale")):
        status, text = verify(folder)
        assert status == 1 and re.search(cause, text) and text.endswith("verdict: different\n")
    lora_bridge.push(save(), server.url, through=shared, name="adapter", exclude=["layers.1.mlp"])
    assert "lacks layers.1.mlp.experts" in verify(save())[1]
    lora_bridge.push(save(), server.url, through=shared)
    server.sees = shared
    status, text = verify(save())
    if server.owner == "vllm":
        assert status == 1 and "pass --through" in text and text.endswith("verdict: cannot tell\n")
    else:  # the copies are uploaded
        assert status == 0
    drop(server, "lora")
    assert "adapter has no effect" in cli("verify", save(), server.url, "--against", "peft").out


@pytest.mark.stress
@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        (r"layers\.1\.mlp", [f"{EXPERTS} in layer 1"]),
        (r"layers\.0\.self_attn", [f"{QKV} in layer 0", f"{OUT} in layer 0"]),
        (r"experts\.3\.", [f"{EXPERTS} 3"]),
    ],
)
def test_a_dropped_part_is_found_with_no_reference(pattern, places, vllm, save, shared):
    lora_bridge.push(save(), vllm.url, through=shared)
    drop(vllm, pattern)
    found = lora_bridge.verify(save(), vllm.url)
    assert (found.verdict, list(found.dropped)) == ("dropped", places)


@pytest.mark.stress
def test_a_part_that_is_applied_wrongly_is_found_by_halves(base, save, shared):
    class Doubling(MockVllm):
        def hold(self, name, folder):
            super().hold(name, folder)
            key = "model.layers.1.self_attn.o_proj.weight"
            self._weights[name][key] += self._weights[name][key] - self.model.state_dict()[key]

    with Doubling(base) as server:
        lora_bridge.push(save(), server.url, through=shared)
        found = lora_bridge.verify(save(), server.url, against="peft")
    assert found.verdict == "different" and f"applies {OUT} in layer 1 otherwise" in found.findings[0].problem


@pytest.mark.stress
def test_a_stale_prefix_cache_is_seen(vllm, save, shared):
    vllm.version = "0.25.1"
    lora_bridge.push(save(), vllm.url, through=shared)
    assert lora_bridge.verify(save(), vllm.url)
    later = lora_bridge.convert(save(times=2), shared.with_name("later"), to="vllm").path
    vllm.hold("adapter", later)  # as another tool would
    assert "prefix cache" in lora_bridge.verify(later, vllm.url).findings[0].problem


@pytest.mark.stress
def test_the_bases_own_code_is_never_offered(vllm, base, save, shared, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked"))
    custom = shutil.copytree(base, tmp_path / "custom")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(custom / "config.json", model_type="custom", architectures=["Custom"], auto_map=classes)
    vllm.hold("adapter", lora_bridge.convert(save(), shared, to="vllm").path)
    vllm.base = "owner/custom"
    with pytest.raises(LoraBridgeError, match="transformers did not load"):
        lora_bridge.verify(save(), vllm.url, model=custom, against="peft", exclude=["experts"])


@pytest.mark.parametrize(
    ("drops", "kind", "server"), [("experts", EXPERTS, "vllm"), ("o_proj", OUT, "sglang")], indirect=["server"]
)
def test_a_kind_of_module_that_has_no_effect_is_named(drops, kind, server, save, shared, cli):
    version = lora_bridge.push(save(), server.url, through=shared).version
    drop(server, drops)
    done = cli("verify", save(), server.url, "--through", shared, "--json")
    found = json.loads(done.out)
    assert (done.status, found["verdict"], found["dropped"]) == (1, "dropped", [kind])
    assert {*found["applied"], kind} == {QKV, OUT, EXPERTS}
    assert list(server.folders) == ["adapter"] and [path.name for path in shared.iterdir()] == [version]


@pytest.mark.parametrize("to", ["vllm", "sglang"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_5_moe_vl"])
def test_the_kinds_are_the_whole_adapter_and_each_is_one_that_the_server_applies(family, to, tmp_path):
    found = case(f"{family}-all")
    unservable = ["kv_b_proj", "in_proj_a", "in_proj_b", "shared_expert_gate"]
    folder = lora_bridge.convert(found, tmp_path / to, to=to, model=found.base, exclude=unservable).path
    probes = Probes.of_file(lora_bridge.open_adapter(folder, model=found.base), folder / WEIGHTS)
    assert sorted(key for kind in probes.kinds for key in kind.keys) == sorted(probes.whole.keys)
    for number, kind in enumerate(probes.kinds):
        with probes.exported(kind, tmp_path / str(number)) as alone:
            report = lora_bridge.check(alone.path, consumer=to, model=found.base, shapes_only=True)
        assert report.verdict == "applied", (kind.name, report.findings)


def test_a_file_that_the_server_is_known_to_drop_a_part_of_fails_with_no_reference(tmp_path):
    found = case("mixtral-all")
    raw = found.copy(tmp_path / "raw")
    with MockVllm(found.base, drops="experts") as server:
        server.hold("adapter", raw)
        result = lora_bridge.verify(raw, server.url)
    assert result.verdict == "dropped" and "experts" in result.findings[0].problem


@pytest.mark.stress
def test_in_bfloat16_the_verdict_is_relative_to_the_noise(base, save, shared, cli):
    with MockVllm(base, torch.bfloat16) as server:

        def verify(served, expected, *flags):
            lora_bridge.push(save(times=served), server.url, through=shared)
            done = cli("verify", save(times=expected), server.url, "--against", "peft", *flags)
            return done.status, done.out

        status, text = verify(1, 1)
        assert status == 0 and "The test cannot tell it from an adapter that is within" in text
        assert verify(1, 1.3)[1].endswith("verdict: different\n")
        # So weak an update vanishes in the rounding, but that is no sign that the server drops it.
        status, text = verify(1e-5, 1e-5, "--through", shared)
        assert status == 1 and text.endswith(f"applied: {EXPERTS}\nverdict: cannot tell\n") and "dropped" not in text


def test_an_untrained_adapter_proves_nothing(vllm, save, shared):
    lora_bridge.push(save(times=0), vllm.url, through=shared)
    assert lora_bridge.verify(save(times=0), vllm.url, through=shared).verdict == "cannot tell"


def test_another_base_with_the_same_shapes_and_name_does_not_pass(vllm, save, shared):
    vllm.model.lm_head.weight.data = vllm.model.lm_head.weight.data.flip(0)
    lora_bridge.push(save(), vllm.url, through=shared)
    found = lora_bridge.verify(save(), vllm.url, against="peft")
    assert not found and found.bare_k3 > 0.1 and "another base" in str(found.findings[0])


@pytest.mark.stress
def test_a_file_with_sequences_of_two_lengths_and_tokens_left_out(server, base, save, shared, tmp_path, cli):
    saved = {key: value.tolist() for key, value in trainers(base, save()).items()}
    for rows in saved.values():
        del rows[1][-4:]
    saved["logprobs"][0][:5] = [None] * 5
    file = tmp_path / "logprobs.json"
    file.write_text(json.dumps(saved))
    lora_bridge.push(save(), server.url, through=shared)

    def verify():
        found = json.loads(cli("verify", save(), server.url, "--against", file, "--json").out)
        return found["verdict"], found["tokens"], found["bare_k3"] is None

    assert verify() == ("applied", 13, False)
    edit_json(file, base_logprobs=None)
    assert verify() == ("applied", 13, True)
    lora_bridge.push(save(times=1.01), server.url, through=shared)
    assert verify() == ("different", 13, True)  # its folder shows that
    server.folders["adapter"] = "/elsewhere"
    assert verify() == ("cannot tell", 13, True)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"input_ids": [3, 4, 5]}, "no table of log-probabilities"),
        ({"base_logprob": [[-1.0, -1.0]]}, "unknown field"),
        ({"input_ids": [[3, 4, -100]]}, "outside the model's vocabulary"),
        ({"logprobs": [[-1.0, -1.0, -1.0]]}, "has n - 1"),
        ({"logprobs": [[1.0, 2.0]]}, "not a loss"),
        ({"logprobs": [[None, None]]}, "not be empty"),
        ({"base_logprobs": [[-1.0, float("nan")]]}, "must be finite"),
        ({"input_ids": [[3] * 99], "logprobs": [[-1.0] * 98]}, "takes fewer than 64"),
    ],
)
def test_a_bad_reference(fields, said, vllm, save):
    vllm.folders["adapter"] = "/elsewhere"
    with pytest.raises(LoraBridgeError, match=said):
        lora_bridge.verify(save(), vllm.url, against={"input_ids": [[3, 4, 5]], "logprobs": [[-1.0, -1.0]]} | fields)


def test_what_stops_the_test_from_running(vllm, save, shared, cli, monkeypatch):
    def error(*flags, folder=None):
        done = cli("verify", folder or save(), vllm.url, *flags)
        assert (done.status, done.out) == (1, "")
        return done.err

    assert "Load it with lora-bridge push" in error()
    lora_bridge.push(save(), vllm.url, name="policy", through=shared)
    assert "It has policy: pass --name" in error()
    lora_bridge.push(save(), vllm.url, through=shared)
    assert "takes peft or a JSON file" in error("--against", "pfet")
    config_only = save(base_model_name_or_path=str(case("qwen3_moe-all").base))
    assert "transformers did not load" in error("--against", "peft", "--same-base", folder=config_only)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install" in error("--against", "peft")
    vllm.sees = shared / "nothing"
    assert "cannot see" in error("--through", shared) and not any(shared.glob("verify-*"))
    vllm.score = lambda prompt, name: [None] * (len(prompt) - 1)
    assert "not finite" in error()
    vllm.before["/v1/completions"] = lambda body: (200, {"choices": []})
    assert "did not give a token for each prompt" in error()
    vllm.before["/v1/completions"] = lambda body: (
        "prompt_logprobs" in body and (400, {"error": {"message": "unsupported"}})
    )
    assert "--enable-lora-embedding-modules" in error()


@pytest.mark.stress
@pytest.mark.parametrize("during", ["load", "log_probabilities"])
def test_ctrl_c_leaves_no_temporary_adapter(during, server, save, shared, monkeypatch, cli):
    version = lora_bridge.push(save(), server.url, through=shared).version
    (client,) = (kind for kind in Server.__subclasses__() if kind.format == server.owner)
    method = getattr(client, during)

    def interrupted(*arguments):
        result = method(*arguments)
        if len(server.folders) > 1:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(client, during, interrupted)
    assert cli("verify", save(), server.url, "--through", shared).status == 130
    assert list(server.folders) == ["adapter"] and [path.name for path in shared.iterdir()] == [version]


def test_a_server_that_has_more_is_not_said_to_lack_it(vllm, save, shared):
    lora_bridge.push(save(), vllm.url, through=shared)
    found = lora_bridge.verify(save(), vllm.url, exclude=["o_proj"])
    assert found.verdict == "different" and "another adapter" in found.findings[0].problem
