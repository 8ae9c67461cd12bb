import logging
import os
from types import SimpleNamespace

import pytest

from tests import suites

os.environ["HF_HUB_OFFLINE"] = "0" if os.environ.get("USE_THE_HUB") else "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and the tests run side by side
for key in ("LORA_BRIDGE_API_KEY", "SGLANG_ADMIN_API_KEY"):
    os.environ.pop(key, None)
pytest.register_assert_rewrite("tests.support", "tests.judges.peft_loader", "tests.zoo.judging")


@pytest.fixture(scope="session", autouse=True)
def separate_cache(tmp_path_factory):
    """Derived specs are kept out of the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process. An exception that it lets through fails the test."""
    from lora_bridge import cli

    monkeypatch.setattr(logging.getLogger("lora_bridge"), "handlers", [])

    def run(*arguments):
        words = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in arguments]
        return SimpleNamespace(status=cli.run(words), **capsys.readouterr()._asdict())

    return run


def pytest_addoption(parser):
    parser.addoption("--suite", action="append", help="run the files that are marked with this suite")
    parser.addoption("--sample", action="store_true", help="of a test that is marked as a sweep, run every fifth case")


def pytest_ignore_collect(collection_path, config):
    wanted = config.getoption("suite") or [suites.DEFAULT]
    is_other = collection_path.match("test_*.py") and suites.suite_of(collection_path) not in wanted
    return is_other or None  # False would overrule --ignore


def pytest_collection_modifyitems(config, items):
    if config.getoption("sample"):
        items[:] = suites.sample(items)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"To repeat this run's samples and fuzzing, set TEST_SEED={suites.SEED}")
