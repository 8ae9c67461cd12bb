"""Files that have PEFT's keys, but by which their writers meant something else than today's PEFT does."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from einops import rearrange

from ..adapter.adapter import Evidence
from ..adapter.extras import Magnitude
from ..adapter.permutations import ROTARY_HALVES
from ..architectures.config import Config
from ..architectures.names import EMBEDDING
from ..architectures.site import Site
from ..architectures.spec import ModelSpec
from ..common.errors import FindingKind
from ..common.lazy import torch
from ..common.versions import Version, parse_version
from ..conversion.reading import Reading
from .settings import PeftSettings

SCALES_EMBEDDING_PAIRS: Version = (0, 18, 0)
# The types whose embedding module scales its output in transformers 4. The first Gemmas did that outside it.
_GEMMAS = ("gemma3", "gemma3_text", "gemma3n", "gemma3n_text", "shieldgemma2")
_SCALED_IF_ASKED = (  # by scale_embedding, and inside the module from transformers 4.41 on
    *("bart", "bigbird_pegasus", "biogpt", "blenderbot", "m2m_100", "mbart", "nllb-moe", "pegasus_x", "plbart"),
    *("seamless_m4t", "seamless_m4t_v2", "trocr", "xglm"),
)
_TORCHTUNES_FIELDS = {"r", "lora_alpha", "target_modules", "peft_type", "base_model_name_or_path"}
_TORCHTUNES_OWN_FILE = "adapter_model.pt"


def embedding_scale(spec: ModelSpec, site: Site) -> float:
    """What the site's module multiplies its output by in transformers 4. Before 0.18, PEFT added a pair after that."""
    is_scaled = spec.family in _GEMMAS or (spec.family in _SCALED_IF_ASKED and spec.config.get("scale_embedding"))
    if not (is_scaled and site.is_embedding and site.leaf.startswith(EMBEDDING)):
        return 1.0
    has_a_share_for_each_layer = site.leaf != EMBEDDING
    return float((site.outputs.rows / (spec.layers if has_a_share_for_each_layer else 1)) ** 0.5)


def undo_old_embedding_scale(reading: Reading, settings: PeftSettings) -> None:
    """Make such a pair an update of the embedding's weight, as all others are."""
    version = parse_version(settings.fields.get("peft_version")) or (0, 0, 0)
    if not settings.is_pefts_own or version >= SCALES_EMBEDDING_PAIRS:
        return
    for site, pieces in reading.pieces.items():
        if (scale := embedding_scale(reading.spec, site)) == 1 or not pieces:
            continue
        if reading.spec.family not in _GEMMAS and not any(version) and "lora_bias" not in settings.fields:
            reading.findings.add(  # PEFT has written that field since 0.14, which is later than transformers 4.41
                FindingKind.ADAPTER,
                f"nothing settles whether {pieces[0].key} was added before or after the embedding's scale",
                'In adapter_config.json, set peft_version to "0.17" if it was trained on transformers 4.41 or later, '
                'and otherwise to "0.18".',
            )
        pieces[:] = [piece.with_scale(piece.scale / scale) for piece in pieces]
        reading.evidence["embedding"] = Evidence("added after its scale", "as PEFT did before 0.18")


def undo_torchtunes_row_order(reading: Reading, settings: PeftSettings) -> None:
    """torchtune holds each rotary pair of q and k in adjacent rows, but for Qwen2, which it holds as it is published.

    Its export reorders every model's B all the same, and never DoRA's magnitudes.
    """
    folder, magnitudes = reading.origin.folder, [extra for extra in reading.extras if isinstance(extra, Magnitude)]
    has_its_file = folder is not None and (folder / _TORCHTUNES_OWN_FILE).is_file()
    if not (settings.fields.keys() <= _TORCHTUNES_FIELDS and (has_its_file or magnitudes)):
        return
    reading.evidence["writer"] = Evidence("torchtune", "shown by its config, and by its own file or its magnitudes")
    if magnitudes:
        reading.extras += PeftSettings(settings.fields | {"use_dora": True}).variants()
    if reading.spec.family == "qwen2":
        reading.undo(ROTARY_HALVES)
        return
    for extra in (extra for extra in magnitudes if extra.module and extra.module.rows.parts in (("q",), ("k",))):
        load = partial(_pairs_apart, extra, _head_size(reading.spec))
        reading.extras[reading.extras.index(extra)] = replace(extra, load=load)


def _head_size(spec: ModelSpec) -> int:
    config = Config(spec.config)
    return config.integer("head_dim", default=config.hidden // config.heads)


def _pairs_apart(magnitude: Magnitude, head_size: int, rows: range | None) -> torch.Tensor:
    whole = rearrange(magnitude.load(None), "(head pair half) -> (head half pair)", half=2, pair=head_size // 2)
    return whole if rows is None else whole[rows.start : rows.stop]
