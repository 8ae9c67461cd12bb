"""The command as people and scripts meet it."""

import json
import os
import pty
import shlex
import subprocess
import sys

import pytest
import torch
from PIL import Image

import lora_bridge
from tests.checkpoints import published_tensors, save_checkpoint
from tests.support import FIXTURES, ROOT, case, release_for

QWEN = case("qwen3_moe-all")
COMMAND = [sys.executable, "-m", "lora_bridge"]


@pytest.fixture
def source(tmp_path):
    return QWEN.copy(tmp_path / "source")


def run(*words, **options):
    return subprocess.run([*COMMAND, *words], cwd=ROOT, capture_output=True, text=True, **options)


def test_each_command_prints_one_json_object(source, tmp_path, cli):
    def result(*words, status=0):
        done = cli(*words, "--json")
        assert done.status == status, done.err
        return json.loads(done.out)

    base, out = save_checkpoint(tmp_path / "base", published_tensors(QWEN), QWEN.base), tmp_path / "out"
    orientation = result("inspect", source)["layout"]["orientation"]
    assert (orientation["value"], orientation["evidence"][:19]) == ("standard", "proved by the shape")
    assert result("check", source)["round_trip_error"] == 0
    assert result("check", source, "--for", "vllm", status=1)["verdict"] == "refused"
    assert result("convert", source, out, "--to", "vllm")["next_step"].startswith("vllm serve")
    assert result("diff", source, out)["same"] is True
    assert result("diff", source, case("qwen3_moe-down"), "--model", base, status=1)["modules"][0]["error"] > 0.5
    assert result("merge", source, tmp_path / "merged", "--model", base)["merged"] == 12
    assert "does not exist" in result("inspect", tmp_path / "absent", status=1)["findings"][0]["problem"]


@pytest.mark.parametrize("words", ["frobnicate", "convert a b", "convert a b --to onnx", "check a --source-tp x"])
def test_usage_errors_exit_with_2(words, cli):
    done = cli(*words.split())
    assert (done.status, done.out) == (2, "")


def test_a_conversion_ends_with_a_summary(source, tmp_path, cli):
    lines = cli("convert", source, tmp_path / "out", "--to", "megatron").out.splitlines()
    assert lines[0].startswith(f"wrote {tmp_path / 'out'} (megatron): 64 tensors, ")
    assert lines[1:] == ["kept: bit-exact"]


@pytest.mark.stress
@pytest.mark.parametrize("format", ["peft", "megatron", "megatron-bridge"])
def test_what_needs_no_values_imports_no_torch(format, source, tmp_path):
    lora_bridge.convert(
        source, tmp_path / "out", to=format, **release_for(format), **({} if format == "peft" else {"tp": 2})
    )
    for words in (["--help"], ["inspect", tmp_path / "out"], ["check", tmp_path / "out", "--shapes-only"]):
        done = run(*words, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert (done.returncode, "typer" in imported, imported & {"torch", "numpy"}) == (0, True, set())


def test_progress_shows_on_a_terminal_only(source, tmp_path):
    assert run("convert", source, tmp_path / "piped", "--to", "megatron").stderr == ""
    screen, terminal = pty.openpty()
    words = [*COMMAND, "convert", source, tmp_path / "out", "--to", "megatron"]
    environment = {"PATH": os.environ["PATH"], "TERM": "xterm", "COLUMNS": "120", "PYTHONUTF8": "1"}
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError), open(screen, "rb", buffering=0) as file:  # a closed terminal raises
            while True:
                shown += file.read(4096)
        assert process.stdout.read().startswith(b"wrote")
    assert all(part in shown for part in (b"converting", b" kB", b"0:00:00"))


def test_the_shell_completes_formats():
    asked = {"_LORA_BRIDGE_COMPLETE": "complete_bash", "COMP_WORDS": "lora-bridge convert --to meg", "COMP_CWORD": "3"}
    assert run(env=os.environ | asked).stdout.split() == ["megatron", "megatron-bridge"]


def test_a_closed_pipe_is_no_error_worth_a_traceback(source):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "inspect", source], cwd=ROOT, stdout=writer, stderr=subprocess.PIPE)
    assert done.stderr == b""


@pytest.mark.parametrize("command", ["inspect", "check"])
def test_text_from_a_file_cannot_drive_the_terminal(command, tmp_path, cli):
    key = "\x1b]0;title\x07[bold]\x9b2J\nok: forged"
    done = cli(command, QWEN.copy(tmp_path / "source", QWEN.tensors | {key: torch.ones(1)}))
    assert done.status == 1
    assert r"\x1b]0;title\x07[bold]\x9b2J\nok: forged" in done.out + done.err


@pytest.mark.parametrize(
    ("name", "printed"),
    [("a b; $(id) `id` 'c'", "a b; $(id) `id` 'c'"), ("--trust-remote-code", "MODEL"), ("a\nb", "MODEL")],
)
def test_text_from_a_file_stays_one_word_of_a_printed_command(name, printed, source, tmp_path, cli):
    (source / "adapter_config.json").write_text(json.dumps(QWEN.config | {"base_model_name_or_path": name}))
    out = tmp_path / "it's $HOME"
    line = cli("convert", source, out, "--to", "vllm", "--model", QWEN.base).out.splitlines()[-1]
    words = subprocess.check_output(["sh", "-c", rf"printf '%s\n' {line}"], text=True).splitlines()
    assert (words[:3], words[-1], words) == (["vllm", "serve", printed], f"adapter={out}", shlex.split(line))


@pytest.fixture
def dead_expert(tmp_path):
    tensors = QWEN.tensors
    for key in (key for key in tensors if "layers.1.mlp.experts" in key and "lora_B" in key):
        tensors[key][:, 2::4] = 0
    return QWEN.copy(tmp_path / "source", tensors)


def test_the_plot_has_the_norms_of_pefts_update(source, cli):
    rows = json.loads(cli("inspect", source, "--plot", "--json").out)["sizes"]["rows"]
    for layer, row in enumerate(rows):
        parts = [value.flatten(1) for key, value in QWEN.update.items() if f"layers.{layer}.mlp.experts" in key]
        assert row == pytest.approx(torch.cat(parts, 1).norm(dim=1).tolist(), rel=1e-5)


def test_a_dead_expert_stands_out_in_the_terminal(dead_expert, cli):
    *_, first, second, summary = cli("inspect", dead_expert, "--plot").out.splitlines()
    assert ("x" in first, second[5:].index("xxxx"), second.count("x")) == (False, 8, 4)
    assert summary == "no update: expert 2 in layer 1"


def test_a_dead_expert_stands_out_in_the_image(dead_expert, tmp_path, cli):
    assert cli("inspect", dead_expert, "--image", tmp_path / "map.png").status == 0
    image = Image.open(tmp_path / "map.png")
    cells = {(layer, e): image.getpixel((192 + 256 * e, 64 + 40 * layer)) for layer in range(2) for e in range(4)}
    assert [cell for cell, (red, green, _) in cells.items() if red > 3 * green] == [(1, 2)]


def test_a_dense_adapter_is_plotted_by_module(cli):
    found = FIXTURES / "peft" / str(case("llama-all"))
    assert "columns: q_proj+k_proj+v_proj, o_proj" in cli("inspect", found, "--plot", "--model", found / "base").out


@pytest.mark.parametrize("name", ["run\u3000one", "a\nb\x1b'\\", os.fsdecode(b"caf\xe9")], ids=ascii)
def test_a_printed_command_leads_to_a_folder_of_any_name(name, tmp_path, cli):
    line = cli("check", QWEN.copy(tmp_path / "plain").rename(tmp_path / name), "--for", "vllm").out.splitlines()[-1]
    words = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {line}"]).split(b"\0")
    assert words[2] == os.fsencode(tmp_path / name)


@pytest.mark.stress
@pytest.mark.parametrize(
    ("words", "status", "complaint"),
    [
        ("inspect source >/dev/full", 1, "No space left"),
        ("--help >/dev/full", 1, "No space left"),
        ("inspect source >&-", 0, ""),
        ("inspect source --exclude nothing --json 2>&-", 0, ""),
        ("inspect source --exclude nothing --json 2>/dev/full", 0, ""),
    ],
)
def test_streams_that_are_full_or_closed(words, status, complaint, source):
    command, environment = f"{shlex.join(COMMAND)} {words}", os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, shell=True, cwd=source.parent, env=environment, capture_output=True, text=True)
    assert (done.returncode, complaint in done.stderr, "Traceback" in done.stderr) == (status, True, False)
    assert "--json" not in words or json.loads(done.stdout)["format"] == "peft"


@pytest.mark.parametrize("odd", ["sparse", "pipe", "loop"])
def test_odd_files_are_refused_in_json(odd, source, tmp_path, cli):
    if odd == "loop":
        source = lora_bridge.convert(source, tmp_path / "loop", to="megatron-bridge", bridge_version="0.8").path
        (data,) = source.glob("*/*.distcp")
        data.unlink()
        data.symlink_to(data.name)
    else:
        (source / "adapter_model.safetensors").unlink()
        path = source / "adapter_model.bin"
        os.mkfifo(path) if odd == "pipe" else torch.save({k: v.to_sparse() for k, v in QWEN.tensors.items()}, path)
    done = cli("convert", source, tmp_path / "out", "--to", "vllm", "--json")
    assert (done.status, json.loads(done.out)["ok"]) == (1, False)


def test_a_tilde_that_names_no_user_is_part_of_the_name(source, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("convert", source, "~nobody-here", "--to", "vllm").status == 0
    assert (tmp_path / "~nobody-here" / "adapter_config.json").exists()


def test_with_json_every_failure_has_a_kind(tmp_path, cli):
    found, out = case("qwen3_moe-all").copy(tmp_path / "adapter"), tmp_path / "out"
    other = case("qwen3_moe-all").copy(tmp_path / "other", lora_alpha=1)
    for status, kind, words in (
        (2, "usage", ["convert", found, out, "--to", "nowhere"]),
        (2, "usage", ["convert", found, "--no-such-flag"]),
        (2, "usage", ["konvert"]),
        (1, "usage", ["convert", found, out, "--to", "vllm", "--tp", 2]),
        (1, "file", ["inspect", tmp_path / "absent"]),
        (1, "destination", ["convert", found, other, "--to", "peft"]),
        (1, "target", ["convert", found, out, "--to", "vllm", "--rank", 1]),
        (1, "different", ["diff", found, other]),
        (1, "refused", ["check", found, "--for", "vllm"]),
        (1, "unreachable", ["verify", found, "http://127.0.0.1:1"]),
        (1, "unreachable", ["push", found, "http://127.0.0.1:1"]),
    ):
        done = cli(*words, "--json")
        assert (done.status, json.loads(done.out)["kind"]) == (status, kind), words


def test_help_has_the_common_flags_first_and_the_rare_ones_last(cli):
    text = cli("convert", "--help").out
    flags = ["--to ", "--model ", "--rank ", "--force ", "--tp ", "--vllm-version ", "--rounding ", "--packing "]
    places = [text.index(f"{flag} ") for flag in flags]
    assert places == sorted(places)
