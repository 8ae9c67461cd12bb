"""One rank's `torch.save` of Bridge's LoRA parameters, under the names that they have in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ....errors import LoraBridgeError
from ....models.site import Role, Site
from ....models.spec import ModelSpec
from ....storage.torch_save import StoredTensor, TorchSaveFile
from ...megatron.names import IN_MTP, MegatronNames, Split, is_known, module_name, parse_key, parse_live, split_of

_WRAPPERS = ("model_state_dict", "adapter_state_dict")  # SkyRL's and verl's


class RankFactor(NamedTuple):
    """A rank's share of a factor.

    Attributes:
        key: Its name in the file.
        tensor: Its values.
        module: Its module's name within a layer.
        site: That module in any layer that has it.
        layer: Its layer's number within the pipeline stage, if that is one of the language model's.
        expert: Its expert's number on the rank, if each expert is a module.
        cuts: How many ways the factor's rows and columns are cut.
    """

    key: str
    tensor: StoredTensor
    module: str
    site: Site
    layer: int | None
    expert: int | None
    cuts: tuple[int, int]

    @property
    def is_stack(self) -> bool:
        """Whether it has an axis of experts."""
        return len(self.tensor.info.shape) == 3


class RankState:
    """The tensors of one file. `others` are those that are no factor of a module of this model."""

    def __init__(self, path: Path, sites: Mapping[str, Site]) -> None:
        saved = TorchSaveFile(path)
        self.file, self.slices, self.others = saved.file, list[RankFactor](), dict[str, StoredTensor]()
        tensors = saved.contents
        if isinstance(tensors, dict):
            tensors = next((tensors[name] for name in _WRAPPERS if name in tensors), tensors)
        if not isinstance(tensors, dict) or not all(
            isinstance(key, str) and isinstance(tensor, StoredTensor) for key, tensor in tensors.items()
        ):
            raise LoraBridgeError(f"{path} holds no state dict of plain tensors", "Copy it from the run again.")
        for key, tensor in tensors.items():
            if own := _parse(key, tensors, sites):
                self.slices.append(own)
            else:
                self.others[key] = tensor


def sites_by_module(spec: ModelSpec) -> dict[str, Site]:
    """A site for each of Megatron's modules. Their shapes are the same in every layer."""
    names = MegatronNames(spec)
    sites = {module_name(site): site for site in spec.sites if is_known(site)}
    return sites | {IN_MTP + module: site for module in sites if (site := names.parse(0, IN_MTP + module))}


def shown_sizes(slices: Iterable[RankFactor]) -> dict[str, int]:
    """The parallel sizes that the shapes prove, by their names in `Sizes`."""
    sizes: dict[str, int] = {}
    for own in slices:
        axis, ways = "etp" if own.site.experts else "tp", math.prod(own.cuts)
        if ways > 1 or split_of(own.site) is not Split.NONE:
            sizes[axis] = max(sizes.get(axis, 1), ways)
        if own.is_stack or own.expert is not None:
            held = own.tensor.info.shape[0] if own.expert is None else own.expert + 1
            sizes["ep"] = min(sizes.get("ep", own.site.batch), max(own.site.batch // held, 1))
    return sizes


def _parse(key: str, tensors: Mapping[str, StoredTensor], sites: Mapping[str, Site]) -> RankFactor | None:
    pair = parse_key(key)
    if pair is None or pair.stacked or pair.a not in tensors or pair.b not in tensors:
        return None
    name, a, b = parse_live(pair.module), tensors[pair.a].info.shape, tensors[pair.b].info.shape
    site = sites.get(name.module)
    if site is None or (not site.tower and (site.layer is None) != (pair.position is None)):
        return None
    axes = (2, 3) if site.experts and name.local_expert is None else (2,)
    if len(a) not in axes or len(b) not in axes or not all(a + b):
        return None
    # Nothing cuts B's axis of the LoRA rank. A shape that is no slice is left for the reader to report.
    rows = site.outputs.only([pair.part]).rows if pair.part else site.outputs.rows
    cuts = _ways(b[-1], a[-2]), _ways(site.inputs, a[-1])
    if key == pair.b:
        cuts = math.prod(cuts) if site.role is Role.HEAD else _ways(rows, b[-2]), 1  # the vocabulary may be padded
    return RankFactor(
        key, tensors[key], name.module, site, None if site.tower else pair.position, name.local_expert, cuts
    )


def _ways(whole: int, own: int) -> int:
    return whole // own if whole and whole % own == 0 else 1
