"""What our client and our plug-in say to each other.

An upload is a safetensors file with vLLM's keys, but with a layer's experts stacked under the key that has no expert's
number. Their first axis has length 1 if they share the factor. Its metadata has a `Manifest`, as JSON.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec

from ...architectures.spec import MTP, ModelSpec
from ...common import dtypes
from ...common.arrays import bytes_of
from ...common.errors import FileError, Finding, FindingKind, Findings
from ...common.messages import listing
from ...conversion import marker
from ...conversion.plan import Plan
from ...pairs.names import factor_keys, key_of_b
from ...pairs.outputs import once_if_shared, with_stacked_experts
from ...servers.connection import Body
from ...servers.server import Export
from ...servers.versions import UPLOADED, VERSION
from ...storage.blocks import Stack
from ...storage.safetensors import Header, lay_out
from ...storage.tensors import Info
from .names import modules_of, served_name

PROTOCOL = 1
ABOUT, LOAD, READ_BACK = "/v1/lora_bridge", "/v1/lora_bridge/load", "/v1/lora_bridge/read_back"
HEADER_BYTES = 16_000_000
_MANIFEST = "lora_bridge_upload"
_CHUNK_BYTES = 2**20  # httpx copies each, and this much stays in the cache
_MOST_FINDINGS = 5


class About(msgspec.Struct):
    """What the plug-in says of itself and its server."""

    protocol: int
    max_lora_rank: int
    most_bytes: int


class Manifest(msgspec.Struct):
    """What an upload says besides its tensors.

    Attributes:
        source: A hash of where the adapter came from.
        version: What the push calls it.
        rank: That of every pair.
        alpha: Their scale is this over the rank.
        copies: For each key that has no bytes of its own, the key whose values it has, as q, k and v may share one A.
        saved_modules: A classifier's head, which only an adapter that the server has converted itself may have.
    """

    source: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{16}\Z")]
    version: Annotated[str, msgspec.Meta(pattern=rf"\A{VERSION.pattern}\Z", max_length=64)]
    rank: Annotated[int, msgspec.Meta(ge=1)]
    alpha: Annotated[float, msgspec.Meta(ge=0)]
    copies: dict[str, str] = {}
    saved_modules: list[str] = []


class Difference(msgspec.Struct):
    """Where a worker's slot does not hold what an upload does.

    Attributes:
        module: vLLM's name for it.
        kind: The slot has no update, or another, or one that the upload lacks. Or the module has no slot.
        experts: Those that it is true of, in a module of experts.
        error: The largest relative error of their updates.
    """

    module: str
    kind: Literal["dropped", "changed", "added", "unplaced"]
    experts: list[int] = []
    error: float = 1.0


class ReadBack(msgspec.Struct):
    """All workers' differences, and the dtype of their slots."""

    differences: list[Difference]
    dtype: str


def packed(plan: Plan) -> Plan:
    """The plan of an export for the newest release, as an upload has it."""
    return with_stacked_experts(plan, lambda slot: served_name(plan.adapter.spec, slot.site, slot.leaf))


def body_of(export: Export) -> Body:
    """Values are copied only a tensor at a time, and only if they are not in row-major order on the CPU."""
    tensors, copies, first_keys = {}, {}, dict[tuple[Any, ...], str]()
    for key, whole in (export.tensors or {}).items():
        tensor = once_if_shared(whole)
        place = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if first_keys.setdefault(place, key) == key:
            tensors[key] = tensor
        else:
            copies[key] = first_keys[place]
    config, (source, version, _) = export.config, export.path.parts
    source, heads = source.removeprefix(UPLOADED), config.get("modules_to_save", [])
    manifest = Manifest(source, version, config["r"], config["lora_alpha"], copies, heads)
    stacks = [Stack([key], Info(dtypes.name_of(one.dtype), tuple(one.shape))) for key, one in tensors.items()]
    metadata = marker.as_metadata(config[marker.KEY]) | {_MANIFEST: msgspec.json.encode(manifest).decode()}
    header, offsets = lay_out(stacks, metadata)

    def chunks() -> Iterator[bytes | memoryview]:
        yield header
        for stack in offsets:
            data = bytes_of(tensors[stack.names[0]])
            yield from (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))

    return Body(len(header) + sum(stack.nbytes for stack in stacks), chunks())


def manifest_of(header: Header) -> Manifest:
    """It raises if there is none, or if a copy has no original."""
    try:
        manifest = msgspec.json.decode(header.metadata.get(_MANIFEST, ""), type=Manifest)
    except msgspec.DecodeError as error:
        raise FileError(f"the upload's {_MANIFEST} is not valid: {error}", "Send it with lora-bridge push.") from None
    if not header.infos.keys() >= set(manifest.copies.values()) or not header.infos.keys().isdisjoint(manifest.copies):
        raise FileError("the upload's copies do not go with its tensors", "Send it with lora-bridge push.")
    return manifest


def shapes_for(spec: ModelSpec, rank: int) -> dict[str, tuple[int, ...]]:
    """Every key that an upload for this model may have, with its largest shape."""
    shapes = {}
    for site in (site for site in spec.sites if site.tower != MTP):
        for leaf, layout in modules_of(spec, site).items():
            keys = factor_keys(served_name(spec, site, leaf), site.is_embedding)
            for key, shape in zip(keys, site.factor_shapes(layout.rows, rank), strict=True):
                shapes[key] = (site.experts, *shape) if site.experts else shape
    return shapes


def require_fits(header: Header, manifest: Manifest, spec: ModelSpec) -> None:
    """Raise unless the upload has only whole pairs of this model, in a dtype that factors may have."""
    infos: Mapping[str, Info] = header.infos | {key: header.infos[first] for key, first in manifest.copies.items()}
    shapes, findings = shapes_for(spec, manifest.rank), Findings()
    partners = {key: key_of_b(key) for key in shapes if key_of_b(key) != key}
    partners |= {b: a for a, b in partners.items()}
    advice = "Is the adapter for the model that this server has?"
    for key, (dtype, shape) in infos.items():
        if key not in shapes:
            findings.add(FindingKind.MODULE, f"{key} is no factor of this {spec.family} model", advice)
        elif shape != shapes[key] and not (len(shapes[key]) == 3 and shape == (1, *shapes[key][1:])):
            problem = f"{key} has shape {list(shape)}, but this model needs {list(shapes[key])}"
            findings.add(FindingKind.SHAPE, problem, advice)
        elif dtype not in dtypes.EPSILON:
            findings.add(FindingKind.DTYPE, f"{key} has dtype {dtype}", "Send it unquantised.")
        elif partners[key] not in infos:
            findings.add(FindingKind.UNPAIRED, f"the upload lacks {partners[key]}", "Send both factors.")
    findings.raise_any()
    if not infos or manifest.saved_modules:
        raise FileError("an upload must have pairs of factors, and nothing else")


def findings_in(differences: list[Difference]) -> list[Finding]:
    """One for each kind of difference."""
    findings = []
    for kind, (words, finding_kind, advice) in _WORDS.items():
        places = [
            f"{one.module} (expert {listing(one.experts)})" if one.experts else one.module
            for one in differences
            if one.kind == kind
        ]
        if places:
            problem = words.format(listing(dict.fromkeys(places), _MOST_FINDINGS))
            findings.append(Finding(problem, (advice,), kind=finding_kind))
    return findings


_AGAIN = "Push the adapter again."
_WORDS = {
    "unplaced": (
        "no worker has a slot for {}",
        FindingKind.DROPPED,
        "Start the server with a --lora-target-modules that has them, or serve merged weights.",
    ),
    "dropped": ("the workers hold no update for {}", FindingKind.DROPPED, _AGAIN),
    "changed": ("the workers hold another update for {}", FindingKind.MISREAD, _AGAIN),
    "added": ("the workers hold an update that the adapter lacks, for {}", FindingKind.MISREAD, _AGAIN),
}
