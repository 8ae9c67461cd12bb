"""Adapters that show where a loader puts them. B is `W @ A.T`, so each of its rows tells which base row it is for."""

import json
from collections import defaultdict
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from lora_bridge.architectures.names import for_each_expert
from lora_bridge.conversion.survey import architecture, language_model
from tests.judges.tiny_models import seeded

RANK = 2
FIELDS = {"applied": "takes", "refused": "refuses", "dropped": "drops", "misread": "misreads"}


class Held(NamedTuple):
    """Factors in a server's buffers, and the base rows to whose output it adds their product. A table has none."""

    base: torch.Tensor | None
    a: torch.Tensor
    b: torch.Tensor


def modules_of(spec, leaves):
    """The language model's modules, as (site, leaf), by their name from the layer on."""
    modules = defaultdict(list)
    for site in (site for site in spec.sites if not site.tower and not site.kernel):
        for leaf in leaves(site):
            if "*" not in (module := site.name_in_layer(leaf)):  # which is in another stack than the layers
                modules[module].append((site, leaf))
    return modules


def weight_of(base, site, rows):
    """transformers' own values of these rows, as `[expert, out, in]`."""
    weights, parts = base.model.state_dict(), {}
    for leaf, layout in site.modules.items():
        name = base.spec.names.name(site, leaf)
        weight = weights[name if name in weights else f"{name}.weight"]
        weight = (weight.mT if site.transposed or site.is_embedding else weight).reshape(site.batch, -1, site.inputs)
        parts |= {part: layout.view(weight, part) for part in layout.parts}
    found = torch.zeros(site.batch, rows.rows, site.inputs)
    for part in rows.parts:
        rows.view(found, part).copy_(parts[part].reshape(rows.view(found, part).shape))
    return found


def factors(base, site, rows):
    """A and B, each with an axis of experts."""
    a = seeded(site.name(rows.parts[0]), (site.batch, RANK, site.inputs))
    return a, weight_of(base, site, rows) @ a.mT


def pairs(site, name, a, b):
    """PEFT's tensors for the module of this full name."""
    ends = ("lora_embedding_A", "lora_embedding_B") if site.is_embedding else ("lora_A.weight", "lora_B.weight")
    names = for_each_expert(name, range(site.experts)) or [name]
    return {
        f"base_model.model.{own}.{end}": factor[index]
        for index, own in enumerate(names)
        for end, factor in zip(ends, (a, b), strict=True)
    }


def save(folder, tensors, targets):
    folder.mkdir(exist_ok=True)
    save_file({key: own.contiguous().clone() for key, own in tensors.items()}, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": sorted(set(targets))}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def outcome_of(tensors, held):
    """Whether every row of every B is held, and held beside its own base row alone."""
    found = [torch.zeros(0)]
    for base, a, b in held:
        used = b.any(1)
        if base is not None and used.any():
            fits = base.shape == (len(b), a.shape[1]) and torch.allclose((base @ a.T)[used], b[used], atol=1e-4)
            if not fits:
                return "misread"
        found.append(b[used, 0])
    given = torch.cat([own.flatten() for key, own in tensors.items() if key.removesuffix(".weight").endswith("B")])
    return "applied" if torch.isin(given, torch.cat(found)).sum() >= len(given) // RANK else "dropped"


def as_fields(spec, outcomes):
    """Those of a `Survey`."""
    return {"architecture": architecture(spec), "language_model": language_model(spec)} | {
        field: sorted(name for name, own in outcomes.items() if own == seen) for seen, field in FIELDS.items()
    }
