"""The files of a set of shards: their names, PEFT's keys within them, and the manifest that tells each slice."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType

from ..algebra.layout import Layout
from ..architectures.names import EXPERTS, Prefixes, TransformersNames
from ..architectures.site import EMBEDDINGS, INDEXER, Role, Site
from ..architectures.spec import ModelSpec
from ..common import limits
from ..common.errors import FileError, FindingKind, LimitError, LoraBridgeError
from ..common.messages import listing
from ..conversion import marker
from ..storage.documents import read_bounded, split_entries
from ..storage.places import Place
from ..storage.safetensors import SafetensorsFile
from .model_types import Split
from .names import unknown_site

# With one expert on each rank, ART leaves this in a key, and only the order of the files tells the number.
UNNUMBERED = f".{EXPERTS}.{{expert}}."
_WHOLE = (Role.LATENT_Q_DOWN, Role.LATENT_KV_DOWN, Role.ROUTER, Role.SHARED_EXPERT_GATE, *INDEXER)
_INTO_HEADS = (Role.QKV, Role.LATENT_Q, Role.LATENT_Q_UP, Role.LATENT_KV_UP, Role.HEAD)
_INWARD = (Role.DELTA_NET_IN, Role.MAMBA_IN, Role.MLP_IN, Role.EXPERTS_IN, Role.SHARED_EXPERT_IN)
_OUTWARD = (Role.DELTA_NET_OUT, Role.MAMBA_OUT, Role.MLP_OUT, Role.EXPERTS_OUT, Role.SHARED_EXPERT_OUT)
_SPLITS = {
    **dict.fromkeys((*_WHOLE, Role.EXPERTS_LATENT_DOWN, Role.EXPERTS_LATENT_UP), Split.NONE),
    **dict.fromkeys(_INTO_HEADS, Split.ROWS),
    **dict.fromkeys(_INWARD, Split.PARTS),
    **dict.fromkeys((*_OUTWARD, Role.ATTENTION_OUT, Role.EMBEDDING), Split.COLUMNS),
}


def shard_names(spec: ModelSpec) -> TransformersNames:
    """In a hand-written family, those of a multimodal model's language model are as in a text model."""
    return TransformersNames(spec.sites, Prefixes() if spec.source == "family" else spec.prefixes)


def numbered(key: str, expert: int | None) -> str:
    """The key with the expert's number that ART has left out. For None, the key without that segment."""
    return key.replace(UNNUMBERED, f".{EXPERTS}." if expert is None else f".{EXPERTS}.{expert}.")


def cut_axis(key: str) -> int:
    """Ranks share the columns of an A, and the rows of a B."""
    return 1 if ".lora_A" in key else 0


def without_tower(name: str) -> str:
    """A multimodal model's name of a module, as ART renames it."""
    return name.replace(".language_model.", ".")


def is_cut(site: Site) -> bool:
    """Whether shards have it as Megatron does. Any other site is whole, and as in transformers."""
    return not site.tower and site.role in _SPLITS and (site.layer is not None or site.role in EMBEDDINGS)


def split_in_shards(site: Site) -> Split:
    """It goes by role alone, so that it holds for any model and no release of a trainer changes what a file means."""
    if not is_cut(site):
        raise unknown_site(site)
    return _SPLITS[site.role]


def rows_in_shards(site: Site) -> Layout:
    """The order of the site's rows, before they are cut."""
    return site.outputs if site.tower else site.grouped_rows


class Slicing(NamedTuple):
    """How a tensor is cut among ranks.

    Attributes:
        ranks: Among how many. For a whole tensor that is 1.
        axis: Along which axis.
        components: The sizes of the parts that are each cut alone. None if there is no manifest to say.
    """

    ranks: int = 1
    axis: int = 0
    components: tuple[int, ...] | None = ()


class ManifestEntry(msgspec.Struct, kw_only=True):
    """One tensor's entry, with ART's field names. `shard_dim` is an axis of its modules, which we do not read."""

    domain: object = UNSET
    sharded: bool
    shard_dim: object = UNSET
    shard_world_size: int
    shard_rank: int
    export_shard_dim: int | UnsetType | None = UNSET
    export_shard_strategy: Literal["uniform", "componentwise"] | UnsetType | None = UNSET
    component_sizes: tuple[int, ...] | UnsetType | None = UNSET

    @staticmethod
    def of(slicing: Slicing | None, rank: int, of_experts: bool) -> ManifestEntry:
        """The entry for one rank's slice. `slicing` is None for the factor that ranks never cut."""
        domain = "expert_tp" if of_experts else "tp"
        if slicing is None:
            return ManifestEntry(domain=domain, sharded=False, shard_dim=None, shard_world_size=1, shard_rank=rank)
        return ManifestEntry(
            domain=domain,
            sharded=True,
            shard_dim=-1 - slicing.axis,
            shard_world_size=slicing.ranks,
            shard_rank=rank,
            export_shard_dim=slicing.axis,
            export_shard_strategy="componentwise" if slicing.components else "uniform",
            component_sizes=slicing.components or UNSET,
        )

    def slicing(self, axis: int) -> Slicing | None:
        """How the entry cuts a factor that has only this axis to cut. None if it makes no sense."""
        if (self.shard_world_size, self.shard_rank) == (1, 0):
            return Slicing()
        components = tuple(self.component_sizes or ())
        makes_sense = (
            self.sharded
            and 0 <= self.shard_rank < self.shard_world_size
            and self.export_shard_dim in (UNSET, axis)
            and self.export_shard_strategy in (UNSET, "componentwise" if components else "uniform")
            and not (components and axis == 1)
        )
        return Slicing(self.shard_world_size, axis, components) if makes_sense else None


def decode_entry(text: bytes) -> ManifestEntry | None:
    """None if it is malformed."""
    try:
        return msgspec.json.decode(text, type=ManifestEntry)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def encode_manifest(entries: Iterable[tuple[Sequence[str], ManifestEntry]]) -> bytes:
    """A manifest file's bytes. Each entry comes with all the keys that have it."""
    texts = ((keys, msgspec.Raw(msgspec.json.encode(entry))) for keys, entry in entries)
    return msgspec.json.encode({key: text for keys, text in texts for key in keys})


_NAME = re.compile(r"adapter_(?:(model)-(\d{1,9})-of-(\d{1,9})\.safetensors|manifest-(\d{1,9})-of-(\d{1,9})\.json)")
_STALE = "Remove the files of the older save, or save again into an empty folder."


@dataclass(frozen=True)
class Shard:
    """One rank's tensors, and its manifest with each entry left as text. Older saves have none."""

    file: SafetensorsFile
    manifest: dict[str, msgspec.Raw] | None


class FileNames(NamedTuple):
    """Those of one rank."""

    weights: str
    manifest: str


def file_names(index: int, count: int) -> FileNames:
    """The names of one rank's files. Ranks are numbered from 0 to below `count`."""
    tag = f"{index + 1:02d}-of-{count:02d}"
    return FileNames(f"adapter_model-{tag}.safetensors", f"adapter_manifest-{tag}.json")


def is_shard(path: Path | Place) -> bool:
    """Whether this is a rank's weights or manifest, by its name."""
    return _NAME.fullmatch(path.name) is not None


def find_shard(place: Place) -> Place | None:
    """A file of a shard set: this one, or one in this folder."""
    return next(iter(place.matching(_NAME)), place if is_shard(place) and place.is_file() else None)


def open_shards(folder: Path) -> tuple[list[Shard], dict[str, Any]]:
    """The shards in rank order, and their marker."""
    weights, manifests = _list(folder)
    shards, tensors = [], 0
    for index, path in enumerate(weights):
        shards.append(Shard(SafetensorsFile(path), _read_manifest(manifests[index]) if manifests else None))
        infos, manifest = shards[-1].file.infos, shards[-1].manifest
        if manifest is not None and manifest.keys() != infos.keys():
            key = min(manifest.keys() ^ infos.keys())
            problem = f"{manifests[index].name} does not match {path.name}: only one of them has {key}"
            raise FileError(problem, _STALE)
        tensors += len(infos)
        if tensors > limits.TENSORS_IN_ALL:
            raise LimitError(f"the shards hold more than the limit of {limits.TENSORS_IN_ALL:,} tensors")
    markers = [marker.read(shard.file.metadata, shard.file.path) for shard in shards]
    for path, other in zip(weights, markers, strict=True):
        if other != markers[0]:
            raise LoraBridgeError(
                f"{path.name} and {weights[0].name} are from different saves: one is stale",
                _STALE,
                kind=FindingKind.STALE,
            )
    return shards, markers[0]


def _read_manifest(path: Path) -> dict[str, msgspec.Raw]:
    return split_entries(read_bounded(path, limits.MANIFEST_BYTES), path, fields=8)


def _list(folder: Path) -> tuple[list[Path], list[Path]]:
    weights, manifests, counts = dict[int, Path](), dict[int, Path](), dict[int, str]()
    for path in sorted(folder.iterdir()):
        if match := _NAME.fullmatch(path.name):
            found, number, count = (
                weights if match[1] else manifests,
                int(match[2] or match[4]),
                int(match[3] or match[5]),
            )
            counts.setdefault(count, path.name)
            if len(counts) > 1:
                raise LoraBridgeError(
                    f"{' and '.join(counts.values())} are from different saves: one is stale",
                    _STALE,
                    kind=FindingKind.STALE,
                )
            if not 1 <= number <= count <= limits.SHARDS or found.setdefault(number, path) != path:
                raise FileError(f"{path.name} has a rank number that is repeated or out of range", _STALE)
    (count,) = counts
    missing = [file_names(index, count).weights for index in range(count) if index + 1 not in weights]
    missing += [file_names(index, count).manifest for index in range(count) if manifests and index + 1 not in manifests]
    if missing:
        raise FileError(
            f"{folder} lacks {listing(missing)}",
            "Every rank's files are needed. Wait for the save to end, or copy them from the other nodes.",
        )
    return [weights[number] for number in sorted(weights)], [manifests[number] for number in sorted(manifests)]
