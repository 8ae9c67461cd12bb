"""A run's settings, in the terms of Bridge's run_config.yaml."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....conversion import marker
from ....errors import LoraBridgeError
from ....storage.documents import read_yaml
from ....storage.torch_dist import METADATA
from ...peft.read import find_weights
from .modules import OVERLAP

RUN_CONFIG = "run_config.yaml"
TRACKER = "latest_checkpointed_iteration.txt"
_SWITCHES = ("use_rslora", "normalize_moe_lora", "share_expert_adapters", OVERLAP)


@dataclass(frozen=True)
class RunSettings:
    """What a run has recorded. Other trainers' settings are translated into this.

    Attributes:
        peft: The fields of Bridge's LoRA, and ms-swift's `use_rslora`.
        model: The fields of Megatron's config, and the base's name.
        marker: Ours, if we wrote the checkpoint.
        peft_file: Where the trainer keeps `peft`, whether or not that file is there.
        model_file: The name of the file where it keeps `model`.
        base_config: The trainer's copy of the base's config.json, if it makes one.
        saves_base: The frozen weights are saved beside the adapter's.
        saves_slices: Each rank saves its parameters as it holds them, and so nothing puts rows back in order.
        is_fsdp: Megatron-FSDP saved it, and so the chunks show data parallelism too.
        pretrained: The checkpoint from which the trainer took the frozen weights.
    """

    peft: Mapping[str, Any] = field(default_factory=dict)
    model: Mapping[str, Any] = field(default_factory=dict)
    marker: Mapping[str, Any] = field(default_factory=dict)
    peft_file: Path = Path(RUN_CONFIG)
    model_file: str = RUN_CONFIG
    base_config: Path | None = None
    saves_base: bool = False
    saves_slices: bool = False
    is_fsdp: bool = False
    pretrained: str | None = None

    def __post_init__(self) -> None:
        # The text "false" would count as true, and so change the scale.
        for file, fields in ((self.peft_file, self.peft), (self.model_file, self.model)):
            for name in _SWITCHES:
                if fields.get(name, False) not in (True, False):
                    problem = f"{file} gives {name} as {fields[name]!r}"
                    raise LoraBridgeError(problem, "Write true or false, with no quotes.")

    @property
    def layers(self) -> Mapping[str, Any]:
        """The settings that tell how layers are numbered. Our marker names only the hybrid way."""
        return {"layer_numbering": "hf", **self.marker} if self.marker else self.model

    @property
    def naming(self) -> dict[str, Any]:
        """The base, as an adapter's config would record it."""
        return {
            "base_model_name_or_path": self.model.get("hf_model_id"),
            "revision": self.model.get("hf_model_revision"),
        }


def find_iteration(folder: Path) -> Path | None:
    """The checkpoint that this folder is. A file stands for its checkpoint."""
    if not folder.is_dir():
        is_ours = folder.suffix == ".distcp" or folder.name in (RUN_CONFIG, METADATA)
        return folder.parent if is_ours else None
    if find_weights(folder):  # a trainer's export, beside the checkpoint that it is from
        return None
    return folder if (folder / METADATA).exists() or any(folder.glob("*.distcp")) else None


def read_run(iteration: Path) -> RunSettings:
    """The config in an iteration's folder."""
    path = iteration / RUN_CONFIG
    if not path.exists():
        return RunSettings(peft_file=path)
    document = read_yaml(path)
    model = section(document, "model")
    # Builder-style configs nest the sizes, and the base's name.
    model = {**section(model, "transformer"), **section(model, "extra_checkpoint_metadata"), **scalars(model)}
    checkpoint = scalars(section(document, "checkpoint"))
    pretrained = checkpoint.get("pretrained_checkpoint")
    return RunSettings(
        scalars(section(document, "peft")),
        scalars(model),
        marker.read(_marker_only(document), path),
        path,
        is_fsdp=checkpoint.get("ckpt_format") == "fsdp_dtensor",
        pretrained=pretrained if isinstance(pretrained, str) else None,
    )


def section(document: Any, *names: str) -> Mapping[str, Any]:
    """The mapping under these nested names, or an empty one."""
    for name in names:
        document = document.get(name) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def scalars(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers, flags and strings. Printing anything else, such as a list of YAML aliases, could take for ever."""
    return {
        key: value for key, value in fields.items() if isinstance(key, str) and isinstance(value, str | int | float)
    }


def _marker_only(document: Mapping[str, Any]) -> Mapping[str, Any]:
    return {marker.KEY: scalars(section(document, marker.KEY))} if marker.KEY in document else {}
