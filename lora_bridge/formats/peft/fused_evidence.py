"""Settling the orientation and the packing of fused experts, once for a whole file."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...adapter.adapter import Evidence, ExpertPacking, Orientation
from ...common import limits
from ...common.spelling import option
from ...common.versions import Version, installed_transformers, parse_version
from ...conversion import marker as markers
from ...conversion.reading import Reading
from ...errors import FindingKind
from ...storage.documents import read_bounded
from .fused_layout import orientation_of
from .settings import PeftSettings

_SINCE_5 = ("gemma4", "qwen3_5")
_MODEL_CARD = "README.md"
_TRANSFORMERS_IN_A_CARD = re.compile(rb"^- Transformers:? ([45])\.\d", re.MULTILINE)  # as Trainer and TRL list it
_UNSLOTH_PACKINGS = {"rank_major": "rank-major", "grouped_by_expert": "by-expert"}


def settle_orientation(
    reading: Reading, settings: PeftSettings, marker: Mapping[str, Any], allowed: Mapping[str, Sequence[Orientation]]
) -> Orientation | None:
    """The file's orientation, or None and a finding. `allowed` has those that the shape of each A fits."""
    witnesses: dict[Orientation, str] = {}
    for key, orientations in allowed.items():
        if len(orientations) == 1:
            witnesses.setdefault(orientations[0], key)
    stamp = settings.fields.get("peft_version")
    version = parse_version(stamp)
    stamped = orientation_of(version, reading.spec.storage) if version else None
    stated = reading.stated_choice(FindingKind.ORIENTATION, "orientation", marker.get("orientation"), markers.NAME)
    if len(witnesses) > 1:
        reading.findings.add(
            FindingKind.ORIENTATION,
            f"the file mixes orientations: {witnesses['standard']} is standard, {witnesses['transposed']} transposed",
            "A tool transposed only some tensors. Go back to its input.",
        )
        return None
    proved = next(iter(witnesses), None)
    if stated and proved and stated.value != proved:
        problem = f"the orientation {stated.value} is {stated}, but the shape of {witnesses[proved]} proves {proved}"
        reading.findings.add(FindingKind.ORIENTATION, problem, f"Do not state it, or check {option('model')}.")
        return None
    orientation: Orientation
    if stated:
        orientation, why = stated.value, stated.evidence
    elif proved:
        against = "" if stamped in (None, proved) else f", against the stamp {stamp}"
        orientation, why = proved, f"proved by the shape of {witnesses[proved]}{against}"
    elif version:
        found = _by_writer(reading, version)
        if found is None:
            choices = (
                f"{option('orientation', orientation_of(version, reading.spec.storage, major))} if it was trained on "
                f"transformers {major}"
                for major in (5, 4)
            )
            reading.findings.add(
                FindingKind.ORIENTATION,
                f"nothing settles the orientation of {next(iter(allowed))}: it is square, and PEFT {stamp} turns it "
                "another way on each release of transformers",
                f"Pass {', or '.join(choices)}.",
            )
            return None
        orientation, why = found[0], f"every shape is square, and PEFT {stamp} writes that {found[1]}"
    else:
        oldest = orientation_of((0, 17, 0), reading.spec.storage, transformers=4)
        reading.findings.add(
            FindingKind.ORIENTATION,
            f"nothing settles the orientation of {next(iter(allowed))}: it is square, and the config has no "
            "peft_version",
            f"Pass {option('orientation')}. PEFT 0.17 wrote no version, and on this family wrote {oldest}.",
        )
        return None
    reading.stored.orientation, reading.evidence["orientation"] = orientation, Evidence(str(orientation), why)
    return orientation


def _by_writer(reading: Reading, peft: Version) -> tuple[Orientation, str] | None:
    """What this PEFT wrote, if that is the same on each transformers that it may have run on, and which those are."""
    storage, folder = reading.spec.storage, reading.origin.folder
    majors, why = [4, 5], "on transformers 4 and 5 alike"
    if reading.origin.live_config is not None:
        majors, why = [installed_transformers()], "on the installed transformers"
    elif storage.separate_in_v4 or reading.spec.source != "family" or reading.spec.family.startswith(_SINCE_5):
        majors, why = [5], "on transformers 5, the first to fuse these experts"
    elif folder and (folder / _MODEL_CARD).is_file():
        card = read_bounded(folder / _MODEL_CARD, limits.CONFIG_BYTES)
        if named := {int(major) for major in _TRANSFORMERS_IN_A_CARD.findall(card)}:
            majors, why = sorted(named), f"on transformers {min(named)}, which {_MODEL_CARD} names"
    found = {orientation_of(peft, storage, major) for major in majors}
    return (found.pop(), why) if len(found) == 1 else None


def settle_packing(
    reading: Reading, settings: PeftSettings, marker: Mapping[str, Any], ranks: Mapping[str, int]
) -> ExpertPacking | None:
    """The file's packing, which no shape tells, or None and a finding. `ranks` has the rank of each B."""
    auto_mapping = _table(settings.fields, "auto_mapping")
    places = [settings.fields, auto_mapping]
    places += [_table(place, "unsloth_fused_expert_lora") for place in places]
    said = sorted({str(place["lora_B_layout"]) for place in places if place.get("lora_B_layout") is not None})
    if "packing" in marker or not said:
        recorded, where = marker.get("packing"), markers.NAME
    else:
        recorded, where = _UNSLOTH_PACKINGS.get(said[0], said) if len(said) == 1 else said, "Unsloth's lora_B_layout"
    packing: ExpertPacking
    if stated := reading.stated_choice(FindingKind.PACKING, "packing", recorded, where):
        packing, why = stated.value, stated.evidence
    elif auto_mapping.get("unsloth_fixed") and max(ranks.values()) > 1:
        reading.findings.add(
            FindingKind.PACKING,
            f"nothing settles how {next(iter(ranks))} is packed: Unsloth saved it with no lora_B_layout",
            f"Pass {option('packing', 'by-expert')} if Unsloth's own expert kernels trained it (February 2026 to "
            f"unsloth_zoo 2026.9.5), or {option('packing', 'rank-major')} if PEFT's did. The shapes are the same.",
        )
        return None
    else:
        packing, why = "rank-major", "PEFT's own, and no other writer left a mark"
    reading.stored.packing, reading.evidence["packing"] = packing, Evidence(str(packing), why)
    return packing


def _table(holder: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    value = holder.get(key)
    return value if isinstance(value, dict) else {}
