"""The package as users get it, run outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT, case
from tests.zoo import judging
from tests.zoo.shrinking import tiny_config

pytestmark = pytest.mark.suite("packaging")


@pytest.mark.sweep("wheel")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_converts(source, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    home = tmp_path / "env"
    venv.create(home, with_pip=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    # Lend it torch, which takes a minute to install. All else comes from the package's own list.
    for path in Path(sysconfig.get_path("purelib")).glob("torch*"):
        (site / path.name).symlink_to(path)
    run(home / "bin" / "pip", "install", "--no-compile", requirement)
    found = case("qwen3_5_moe_vl-all")
    command = [home / "bin" / "lora-bridge", "convert", found.folder, "out", "--to", "verl", "--tp", "1"]
    assert "wrote out" in run(*command, "--model", found.base)
    assert "same update" in run(
        home / "bin" / "python", "-m", "lora_bridge", "diff", found.folder, "out", "--model", found.base
    )
    assert (site / "lora_bridge" / "py.typed").exists()
    derived = judging.train(tiny_config("granitemoe"), tmp_path).adapter
    assert "wrote shards" in run(home / "bin" / "lora-bridge", "convert", derived, "shards", "--to", "megatron")
    assert "applied" in run(home / "bin" / "lora-bridge", "check", derived, "--for", "peft")


# ART's own extra pins this transformers, beside a build of torch that only its own index has.
@pytest.mark.parametrize("trainer", ["verl==0.9.1", "ms-swift==4.6.0", "openpipe-art==0.5.23\ntransformers==5.2.0"])
def test_the_peft_extra_resolves_beside_a_trainers_pins(trainer):
    command = [ROOT / ".venv/uv/bin/uv", "pip", "compile", "--python-version", "3.12", "-"]
    wanted = f"lora-bridge[peft] @ {ROOT.as_uri()}\n{trainer}"
    done = subprocess.run(command, input=wanted, capture_output=True, text=True)
    assert (done.returncode, "\npeft==" in done.stdout) == (0, True), done.stderr
