import functools

import pytest

from tests.judges import vllm_loader


@pytest.fixture(scope="session")
def server():
    """vLLM's model class and LoRA manager for a base folder. Building one takes a while, so each is kept."""
    return functools.cache(lambda base, **flags: vllm_loader.Server(str(base), **flags))
