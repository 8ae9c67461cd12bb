import pytest

from tests.judges import tiny_models
from tests.mock_servers import MockSglang, MockVllm
from tests.support import case, edit_json

QWEN = case("qwen3_moe-all")


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny-qwen"
    tiny_models.build(QWEN.base).save_pretrained(folder)
    return folder


@pytest.fixture
def save(base, tmp_path):
    """Saves the fixture under `tmp_path`, with its Bs multiplied by `times`."""

    def saved(name="adapter", times=1.0, **fields):
        tensors = {key: value * times if "lora_B" in key else value for key, value in QWEN.tensors.items()}
        folder = QWEN.copy(tmp_path / name, tensors)
        edit_json(folder / "adapter_config.json", **{"base_model_name_or_path": str(base)} | fields)
        return folder

    return saved


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def vllm(base):
    with MockVllm(base) as running:
        yield running


@pytest.fixture
def sglang(base):
    with MockSglang(base) as running:
        yield running


@pytest.fixture(params=["vllm", "sglang"])
def server(request):
    return request.getfixturevalue(request.param)
