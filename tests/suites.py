"""Which tests a run takes: those of some suites, and of a sweep a sample that varies with the commit.

A file that needs more than the default environment says so with `pytestmark = pytest.mark.suite("name")`.
"""

import ast
import os
import subprocess
import zlib
from pathlib import Path

DEFAULT = "default"
_SAMPLE_ONE_IN = 5


def _commit():
    found = subprocess.run(["git", "rev-parse", "--short=8", "HEAD"], cwd=Path(__file__).parent, capture_output=True)
    return found.stdout.decode().strip()


# It is put in the environment so that every worker and child has the same, even if a commit is made meanwhile.
SEED = os.environ["TEST_SEED"] = os.environ.get("TEST_SEED") or _commit()


def suite_of(path):
    """The file is not imported, since what it imports may not be installed."""
    for statement in ast.parse(path.read_text()).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "pytestmark":
            for node in ast.walk(statement):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "pytest.mark.suite":
                    return ast.literal_eval(node.args[0])
    return DEFAULT


def sample(items, seed=SEED):
    """Of each test that is marked as a sweep, every fifth case, and those that its mark names. No slow test."""
    counts, start = {}, zlib.crc32(seed.encode())
    for item in items:
        sweep = item.get_closest_marker("sweep")
        number = counts[item.function] = counts.get(item.function, start) + 1
        if item.get_closest_marker("slow"):
            continue
        if sweep is None or number % _SAMPLE_ONE_IN == 0 or any(always in item.name for always in sweep.args):
            yield item
