import re
import shlex

import pytest
import torch.distributed as dist
import typer

import lora_bridge
from lora_bridge.cli.app import build_app
from lora_bridge.models.families import FAMILIES
from tests.judges import ranks
from tests.snippets import PAGES, blocks, furnish
from tests.support import ROOT


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "(?:bash|python)")], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, monkeypatch, cli):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks(page, "bash")).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "lora-bridge":
            assert cli(*words).status == line.endswith("# exits with 1"), line
        else:  # CI runs these itself
            assert program in ("./dev", "pip")
    names = {}
    for code in blocks(page, "python") if page.name != "megatron.md" else ():  # tests/live/bridge runs those
        exec(code, names)
    if "update_samplers" in names:
        ranks.launch(lambda: names["update_samplers"](dist.group.WORLD), 2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text()):
        assert (page.parent / path).exists()
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_flag_name_and_family_is_documented():
    commands = typer.main.get_command(build_app()).commands.values()
    flags = {flag for command in commands for parameter in command.params for flag in parameter.opts if flag[0] == "-"}
    for page, names in {
        "commands.md": flags,
        "python-api.md": lora_bridge.__all__,
        "merging.md": lora_bridge.refit.__all__,
        "families.md": FAMILIES,
    }.items():
        assert set(names) - set(re.findall(r"[\w-]+", (ROOT / "docs" / page).read_text())) == set()
