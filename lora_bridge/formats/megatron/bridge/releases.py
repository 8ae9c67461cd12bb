"""What differs between the releases of Bridge."""

from __future__ import annotations

from ....adapter.adapter import LayerNumbering
from ....common.spelling import option
from ....common.versions import parse_version
from ....errors import LoraBridgeError
from ....models.spec import ModelSpec
from ..names import HYBRID_FAMILIES

_LAST_PLAIN, _FIRST_HYBRID = (0, 6), (0, 8)  # no release between these was published
RELEASES: dict[LayerNumbering, str] = {"hf": "0.6 and earlier", "hybrid": "0.8 and later"}
_OLD, _NEW = "0.5.2", "0.8.0"
CONTENT_METADATA = "content_metadata"

# Bridge cannot build these from transformers' config. Its LoRA is judged on them in a plain megatron-core model.
WITHOUT_RECIPE = ("mixtral", "qwen2_moe")


def numbering_in(release: str | None, spec: ModelSpec) -> LayerNumbering:
    """That of a release. With none, that of the releases before 0.8."""
    version = parse_version(release)
    if version is None or spec.family not in HYBRID_FAMILIES or version[:2] <= _LAST_PLAIN:
        return "hf"
    if version[:2] < _FIRST_HYBRID:
        raise LoraBridgeError(
            f"how Megatron-Bridge {release} numbers the layers of {spec.family} is not known",
            f"Pass {option('bridge_version', _NEW)} if your model's config has a "
            f"hybrid_layer_pattern, and otherwise {option('bridge_version', _OLD)}.",
        )
    return "hybrid"


def wants_content_metadata(release: str | None) -> bool:
    """Whether its trainer fails on a checkpoint whose common.pt has no such entry. verl's loader does not look."""
    version = parse_version(release)
    return version is not None and version < (0, 6, 0)


def wants_all_of_qkv(release: str | None) -> bool:
    """Whether its CanonicalLoRA can be saved and loaded only with all three."""
    version = parse_version(release)
    return version is not None and version[:2] < _FIRST_HYBRID


def releases_that_load(spec: ModelSpec, numbering: LayerNumbering, has_content_metadata: bool) -> tuple[str, list[str]]:
    """In words, the releases that load such a checkpoint. And one of each kind that does not."""
    if numbering == "hybrid":
        return "0.8", [_OLD]
    last, others = ("0.6", [_NEW]) if spec.family in HYBRID_FAMILIES else ("0.8", [])
    if has_content_metadata:
        return f"0.5 to {last}", others
    span = last if last == "0.6" else f"0.6 to {last}"
    return f"{span}, and in 0.5 through verl but not through Bridge's own trainer", [_OLD, *others]
