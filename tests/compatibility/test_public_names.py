"""Public names, keywords, flags and JSON keys are never taken away, and are added on purpose."""

import pytest

from tests.compatibility.public_names import WIDE_TERMINAL, current, recorded


@pytest.fixture
def facts(cli, monkeypatch, tmp_path):
    for variable, value in WIDE_TERMINAL.items():
        monkeypatch.setenv(variable, value)
    return current(cli, tmp_path)


def test_what_was_public_still_is(facts):
    lost = sorted(recorded() - facts)
    assert not lost, "\n".join(["Users may rely on these, so bring them back:", *lost])


def test_what_is_public_is_recorded(facts):
    new = sorted(facts - recorded())
    assert not new, "\n".join(["To promise these for good, run: python -m tests.compatibility.public_names", *new])
