"""A sample of the table of SGLang's classes. `./dev servers` writes it all."""

import pytest

from tests.surveys import sglang_survey, tables

# isort: split
from lora_bridge.formats.sglang.model_types import table


@pytest.mark.parametrize("model_type", ["phi3", "minimax_m2"])
def test_a_row_is_what_the_survey_gives(model_type):
    assert tables.row(sglang_survey, model_type) == (table()[model_type], None)
