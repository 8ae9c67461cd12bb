"""The code in the docs, and a folder to run it in."""

import re

from tests.checkpoints import published_tensors, save_checkpoint
from tests.support import ROOT, case, edit_json

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def furnish(folder):
    """With `base`, a tiny Qwen3-MoE, and `adapter`, which real PEFT saved for it."""
    found = case("qwen3_moe-all")
    save_checkpoint(folder / "base", published_tensors(found), found.base)
    edit_json(found.copy(folder / "adapter") / "adapter_config.json", base_model_name_or_path=str(folder / "base"))
    return found
