"""Files that torch.save wrote, read without torch.load."""

import os
import zipfile

import pytest
import torch

from lora_bridge import LoraBridgeError
from lora_bridge.storage.torch_save import TorchSaveFile


def saved(tmp_path, contents):
    torch.save(contents, tmp_path / "saved.pt")
    return tmp_path / "saved.pt"


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(name, change(name, data))


def test_views_and_dtypes_come_back_as_they_were(tmp_path):
    flat = torch.randn(60)
    tensors = {
        "offset": flat[7:19].view(3, 4),
        "transposed": flat.view(6, 10).T,
        "strided": flat.view(6, 10)[1::2, 2:9:3],
        "expanded": flat[3:5].expand(4, 2),
        "empty": flat.view(6, 10)[6:],
        "scalar": flat[11],
        **{str(dtype): flat.to(dtype)[5:] for dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool)},
    }
    contents = TorchSaveFile(saved(tmp_path, {"step": 3, "model": tensors})).contents
    assert contents["step"] == 3
    for key, tensor in tensors.items():
        stored = contents["model"][key]
        assert stored.info == (str(tensor.dtype).removeprefix("torch."), tensor.shape)
        assert torch.equal(stored.read().double(), tensor.double())
    assert torch.equal(contents["model"]["strided"].rows(range(1, 3)).read(), tensors["strided"][1:])


def test_parameters_keep_their_attributes(tmp_path):
    layer, plain = torch.nn.Linear(3, 2), torch.randn(2)
    layer.weight.partition_dim = plain.partition_dim = 1
    contents = TorchSaveFile(saved(tmp_path, [layer.state_dict(keep_vars=True), plain])).contents
    assert contents[0]["weight"].attributes == contents[1].attributes == {"partition_dim": 1}
    assert torch.equal(contents[0]["weight"].read(), layer.weight)
    assert torch.equal(contents[0]["bias"].read(), layer.bias)


def test_nothing_is_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = saved(tmp_path, {"x": MakesFolder()})
    with pytest.raises(LoraBridgeError, match=r"asks to unpickle posix\.mkdir"):
        TorchSaveFile(path)
    assert TorchSaveFile(path, ["posix.mkdir"]).contents["x"].name == "mkdir"
    assert not (tmp_path / "made").exists()


def test_damage_is_named(tmp_path):
    path = saved(tmp_path, {"x": torch.ones(8)})
    stored = TorchSaveFile(path).contents["x"]
    rewritten(path, lambda name, data: data[:-4] if name.endswith("data/0") else data)
    with pytest.raises(LoraBridgeError, match="changed while it was read"):
        stored.read()
    with pytest.raises(LoraBridgeError, match="past the end of its storage"):
        TorchSaveFile(path)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(LoraBridgeError, match="truncated"):
        TorchSaveFile(path)
