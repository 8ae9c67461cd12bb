import re
import shlex
import subprocess
import sys
import time
from types import SimpleNamespace
from typing import get_args

import pytest
import torch.distributed as dist
import typer
from safetensors.torch import load_file

import lora_bridge
from lora_bridge.architectures.families import FAMILIES
from lora_bridge.cli.app import build_app
from lora_bridge.conversion.verdict import Outcome
from lora_bridge.operations import watch
from lora_bridge.tools.table import TOOLS, formats
from tests import mock_hub
from tests.docs import tested_page
from tests.judges import ranks, tiny_models
from tests.mock_servers import MockVllm
from tests.operations.test_extract import tune
from tests.snippets import PAGES, blocks, furnish, with_url
from tests.support import ROOT

DOCS = ROOT / "docs"
QUICKSTART = DOCS / "quickstart.md"
WALK_THROUGH = DOCS / "walk-through.md"  # tests/tools/bridge runs it
WITH_SNIPPETS = [page for page in PAGES if page not in (QUICKSTART, WALK_THROUGH) and blocks(page, "(?:bash|python)")]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An imitation of vLLM, on the base in a furnished working folder."""
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    with MockVllm(tmp_path / "base") as running:
        yield running


@pytest.mark.stress
@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.name)
def test_the_snippets_run(page, server, cli, tmp_path, monkeypatch):
    """A bucket is fsspec's file system in memory, and a watch ends as if by Ctrl-C when it first waits."""
    lines = with_url("".join(blocks(page, "bash")), server).replace("s3://bucket", f"memory://{tmp_path.name}")
    if " tuned " in lines:
        tune(tiny_models.build(tmp_path / "base"), tmp_path / "training")[0].rename("tuned")
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=time.monotonic, sleep=stop_at_the_first_poll))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ranks.LOOPBACK)
    for line in lines.splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "lora-bridge":
            with mock_hub.serving(tmp_path / "hub"):
                done = cli(*words)
            assert done.status == (130 if "--watch" in words else line.endswith("# exits with 1")), done.err
            assert "--watch" not in words or "is now step-" in done.out
        elif program == "torchrun":
            subprocess.run([sys.executable, *ranks.torchrun(words[1]), *words[2:]], check=True, capture_output=True)
        else:  # CI runs these itself
            assert program in ("./dev", "pip")
    names = {}
    for code in blocks(page, "python") if page.name != "megatron.md" else ():  # tests/tools/bridge runs those
        exec(with_url(code, server), names)
    if "update_samplers" in names:
        ranks.launch(lambda: names["update_samplers"](dist.group.WORLD), 2)


def stop_at_the_first_poll(seconds):
    if seconds == watch.POLL_SECONDS:
        raise KeyboardInterrupt


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_lies_in_a_block_that_nothing_runs(page):
    for line in "".join(blocks(page, "text")).splitlines():
        assert not line.startswith(("lora-bridge", "torchrun"))
        assert not re.search("vllm serve|launch_server", line) or page.name in ("pushing.md", "serving.md")


def without_seconds(output):
    return re.sub(r"[\d.]+ s$", "", output, flags=re.MULTILINE)


@pytest.mark.parametrize("page", [ROOT / "README.md", QUICKSTART], ids=lambda page: page.name)
def test_the_tour_prints_what_it_shows(page, tmp_path, monkeypatch, capsys, cli):
    monkeypatch.chdir(tmp_path)
    (script,) = blocks(QUICKSTART, "python")
    exec(script, {})
    capsys.readouterr()  # transformers' progress bars
    _, *steps = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)
    assert steps
    for step in steps:
        line, _, shown = step.partition("\n")
        program, *words = shlex.split(line, comments=True)
        done = cli(*words)
        assert (program, done.status) == ("lora-bridge", line.endswith("# exits with 1")), line
        printed = (done.err + done.out).replace(str(tmp_path), "/tmp/quickstart")
        assert without_seconds(printed) == without_seconds(shown)


def test_the_example_of_a_format_writes_an_adapter(tmp_path, monkeypatch):
    (code,), names = blocks(DOCS / "adding-a-tool.md", "python"), {}
    exec(code, names)
    monkeypatch.setitem(TOOLS, "toy", names["TOOL"])
    furnish(tmp_path)
    done = lora_bridge.convert(tmp_path / "adapter", tmp_path / "toy", to="toy", exclude=["experts"], rank=8)
    assert len(load_file(done.path / names["FILE"])["layers.0.self_attn.q_proj:A"]) == 8


def test_the_traced_functions_are_in_their_files():
    rows = re.findall(r"^\| `(\S+\.py)` \| (.*?) \|", (DOCS / "tracing-a-conversion.md").read_text(), re.MULTILINE)
    assert rows
    for path, functions in rows:
        defined = re.findall(r"def (\w+)", (ROOT / "lora_bridge" / path).read_text())
        assert set(re.findall(r"\w+", functions)) <= set(defined), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_files_that_it_names_exist(page):
    for path in re.findall(r"`(\w+/(?:\w+/)*(?:\w+\.(?:py|sh|json|txt))?)`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "lora_bridge" / path).exists(), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        assert (page.parent / path).exists()
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_page_of_what_has_been_run_is_up_to_date():
    assert tested_page.PAGE.read_text() == tested_page.page()


def test_every_flag_name_and_family_is_documented():
    commands = typer.main.get_command(build_app()).commands.values()
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts if flag[0] == "-"}
    for page, names in {
        "commands.md": flags,
        "python-api.md": lora_bridge.__all__,
        "streaming.md": lora_bridge.refit.__all__,
        "tested.md": FAMILIES,
        "formats.md": formats(),
        "serving.md": get_args(Outcome),
    }.items():
        assert set(names) - set(re.findall(r"[\w-]+", (DOCS / page).read_text())) == set()
