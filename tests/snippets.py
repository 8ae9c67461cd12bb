"""The code in the docs, and a folder to run it in."""

import doctest
import importlib
import pkgutil
import re
import shlex
from pathlib import Path

import peft
import torch

import lora_bridge
from tests.checkpoints import published_tensors, save_checkpoint
from tests.judges import peft_loader, tiny_models
from tests.mock_servers import MockVllm
from tests.support import ROOT, case, edit_json

URL = "http://localhost:8000"  # nothing is sent there: an imitation's URL takes its place
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def furnish(folder):
    """With `base`, a tiny Qwen3-MoE; `adapter`, which real PEFT saved for it; and that as a Bridge `run`."""
    found = case("qwen3_moe-all")
    save_checkpoint(folder / "base", published_tensors(found), found.base)
    edit_json(found.copy(folder / "adapter") / "adapter_config.json", base_model_name_or_path=str(folder / "base"))
    lora_bridge.convert(folder / "adapter", folder / "run", to="megatron-bridge", bridge_version="0.8")
    return found


def with_url(code, server):
    code = code.replace(URL, server.url)
    assert set(re.findall(r"https?://[\w.:-]+", code)) <= {server.url}
    return code


def examples():
    """The package's docstrings that have `>>>` lines, by name."""
    names = [module.name for module in pkgutil.walk_packages(lora_bridge.__path__, "lora_bridge.")]
    modules = [
        importlib.import_module(name) for name in names if not name.endswith("__main__") and "vllm_plugin" not in name
    ]
    return {test.name: test for module in modules for test in doctest.DocTestFinder().find(module) if test.examples}


def run_example(test, **names):
    """In a furnished folder, with the objects that a user would have at hand."""
    base = case("qwen3_moe-all").base
    test.globs.update(lora_bridge=lora_bridge, peft=peft, torch=torch, **names)
    test.globs.update(peft_model=peft_loader.load(base, "adapter"), parameters=tiny_models.build(base).state_dict())
    report = []
    with MockVllm(Path("base").absolute()) as server:
        for example in test.examples:
            example.source = with_url(example.source, server)
        result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)


def start_line(page, program, **values):
    """The one line of a page that starts this server: its variables, and the rest with its placeholders filled in."""
    (line,) = (line for block in blocks(ROOT / "docs" / page, "text") for line in block.splitlines() if program in line)
    before, _, after = line.partition(program)
    filled = re.sub("|".join(rf"\b{name}\b" for name in values), lambda name: shlex.quote(str(values[name[0]])), after)
    return dict(word.split("=") for word in before.split()), filled
