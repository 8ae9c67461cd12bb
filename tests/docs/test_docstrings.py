"""Every `>>>` example in the package runs, and prints what it says."""

import pytest

from tests.judges import ranks
from tests.snippets import examples, furnish, run_example

ON_RANKS = ("send", "receive")
# These run in the suites of their tools.
WITH_THEIR_JUDGES = (".load_into_megatron.", ".from_megatron.", ".refit.samplers.")
EXAMPLES = {name: test for name, test in examples().items() if not any(part in name for part in WITH_THEIR_JUDGES)}


@pytest.mark.stress
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name, tmp_path, monkeypatch):
    furnish(tmp_path)
    monkeypatch.chdir(tmp_path)
    if name.endswith(ON_RANKS):
        ranks.launch(run_example, 2, EXAMPLES[name])
    else:
        run_example(EXAMPLES[name])
