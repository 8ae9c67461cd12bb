"""The fixtures, and ways to make and bend adapters. Nothing here uses lora_bridge."""

import json
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
LATEST = "peft0.22.0-tf5.27.1"
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]

_V4_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class Case:
    """An adapter that real PEFT saved."""

    folder: Path

    def __str__(self):
        return self.folder.name

    def __fspath__(self):
        return str(self.folder)

    @property
    def base(self):
        return self.folder / "base"

    @property
    def about(self):
        return read_json(self.folder / "about.json")

    @property
    def config(self):
        return read_json(self.folder / CONFIG)

    @property
    def tensors(self):
        return load_file(self.folder / WEIGHTS)

    @property
    def hints(self):
        """The model, and what a user would have to state about the few files that cannot tell."""
        hints = {"model": self.base}
        if self.folder.name.startswith("gpt_oss-down") and "peft0.18" not in self.folder.name:
            is_turned = self.folder.name.endswith(("peft0.19.1-tf4.57.6", "peft0.19.0-tf5.6.2"))
            hints["orientation"] = "transposed" if is_turned else "standard"
        if "with_base" in self.folder.name:
            hints["exclude"] = ["base_layer.weight"]
        return hints

    @property
    def update(self):
        """What the writer's own merge added, by the names and shapes of transformers 5."""
        update, experts = {}, {}
        for name, delta in load_file(self.folder / "update.safetensors").items():
            for old, new in (("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
                name = name.replace(f".{old}.", f".{new}.")
            if match := _V4_EXPERT.fullmatch(name):
                experts.setdefault((match[1], match[3]), {})[int(match[2])] = delta
            else:
                turned = self.about["model"] == "qwen3_vl_moe" and self.about["experts_held"] == "in_out"
                update[name] = delta.mT if turned and delta.ndim == 3 else delta
        stacks = {
            key: torch.stack([found.get(e, torch.zeros_like(next(iter(found.values())))) for e in range(4)])
            for key, found in experts.items()
        }
        for (parent, part), stack in stacks.items():
            if part == "down":
                update[f"{parent}.down_proj"] = stack
            else:
                halves = [stacks.get((parent, half), torch.zeros_like(stack)) for half in ("gate", "up")]
                update[f"{parent}.gate_up_proj"] = torch.cat(halves, 1)
        return update

    def copy(self, folder, tensors=None, **fields):
        """A copy that names its base, with other tensors or config fields."""
        save_adapter(folder, self.tensors if tensors is None else tensors, self.config | fields, self.base)
        return folder


def cases(pattern="*"):
    found = [Case(path) for path in sorted((FIXTURES / "peft").glob(pattern)) if (path / WEIGHTS).exists()]
    assert found, pattern
    return found


def case(name):
    """By its folder's name, in which the latest versions may be left out."""
    return cases(name if "-peft" in name else f"{name}-{LATEST}")[0]


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **fields):
    path.write_text(json.dumps(read_json(path) | fields))


def save_adapter(folder, tensors, config, base=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous().clone() for key, value in tensors.items()}, folder / WEIGHTS)
    named = {"base_model_name_or_path": str(base)} if base else {}
    (folder / CONFIG).write_text(json.dumps(config | named))
    return folder


def copy_tree(source, folder):
    return Path(shutil.copytree(source, folder))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def renamed(tensors, old, new):
    return {re.sub(old, new, key): value for key, value in tensors.items()}


def without(tensors, pattern):
    return {key: value for key, value in tensors.items() if not re.search(pattern, key)}


def packed_by_expert(tensors, experts=4):
    """Fused Bs as Unsloth packed them."""
    return {
        key: value.unflatten(1, (-1, experts)).transpose(1, 2).flatten(1)
        if re.search(r"experts\.(base_layer\.)?lora_B", key)
        else value
        for key, value in tensors.items()
    }


def same_bits(one, other):
    return one.dtype == other.dtype and one.shape == other.shape and _bytes(one).equal(_bytes(other))


def _bytes(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in expected if not same_bits(found[key], expected[key])] == []


def assert_same_update(found, expected, tolerance=1e-5):
    assert expected
    assert sorted(found) == sorted(expected)
    for name, delta in expected.items():
        assert found[name].shape == delta.shape, name
        assert (found[name].float() - delta).norm() <= tolerance * delta.norm(), name


def deepened(found, folder):
    """A real adapter stretched to four layers, for virtual pipeline stages. Its base's config is in `base`."""
    config = read_json(found.base / "config.json") | {"num_hidden_layers": 4}
    (folder / "base").mkdir(parents=True)
    (folder / "base" / "config.json").write_text(json.dumps(config))
    later = renamed(found.tensors, r"layers\.(\d)", lambda match: f"layers.{int(match[1]) + 2}")
    tensors = found.tensors | {key: value.flip(0) for key, value in later.items()}
    return save_adapter(folder, tensors, found.config, folder / "base")


def restore_ctrl_c():
    """For a child process. Tests that a shell runs in the background would pass on an order to ignore it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def release_for(format):
    """The options that stand for a tool which is not installed here."""
    return {"megatron-bridge": {"bridge_version": "0.8"}, "vllm": {"vllm_version": "0.36"}}.get(format, {})
