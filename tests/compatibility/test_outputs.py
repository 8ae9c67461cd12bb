"""No byte of any output changes by accident."""

import pytest

from tests.compatibility.outputs import RECORD, entries
from tests.support import read_json

pytestmark = pytest.mark.suite("outputs")

ENTRIES, RECORDED = entries(), read_json(RECORD)
IF_MEANT = "If this change is meant, run: python -m tests.compatibility.outputs"


def test_the_record_has_a_line_for_each_fixture_and_no_other():
    assert sorted(ENTRIES) == sorted(RECORDED), IF_MEANT


@pytest.mark.parametrize("name", ENTRIES)
def test_the_output_is_as_recorded(name):
    assert ENTRIES[name]() == RECORDED.get(name), IF_MEANT
