"""No file of tests goes unrun, and a sample varies."""

import re
from types import SimpleNamespace

from tests import suites
from tests.support import ROOT


def test_a_task_runs_every_file():
    script = (ROOT / "dev").read_text()
    run = {suites.DEFAULT, *re.findall(r"--suite ([\w-]+)", script)}
    for path in (ROOT / "tests").rglob("test_*.py"):
        assert suites.suite_of(path) in run or str(path.relative_to(ROOT)) in script, path
    assert suites.suite_of(ROOT / "tests/tools/vllm/test_exports.py") == "vllm"


def test_the_samples_of_some_commits_cover_a_sweep():
    mark = SimpleNamespace(args=["always"])
    names = [*map(str, range(19)), "always"]
    items = [SimpleNamespace(name=name, function="sweep", get_closest_marker={"sweep": mark}.get) for name in names]
    samples = [{item.name for item in suites.sample(items, str(commit))} for commit in range(30)]
    assert all("always" in sample and len(sample) <= 5 for sample in samples)
    assert set.union(*samples) == set(names)
