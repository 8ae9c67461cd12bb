"""Each kind of module of an adapter's tensors alone, as an adapter of its own for a server to load."""

from __future__ import annotations

import math
import re
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...adapter.adapter import Adapter
from ...adapter.piece import Piece
from ...architectures.names import split_expert
from ...architectures.site import Role, Site
from ...common.lazy import torch
from ...servers.server import Export
from ...servers.versions import UPLOADED
from ...storage.blocks import Block, Stack
from ...storage.documents import read_config, to_json
from ...storage.file_kinds import CONFIG_FILE, WEIGHTS_FILE
from ...storage.safetensors import SafetensorsFile, write_safetensors
from ...storage.staging import Stage
from ...storage.tensors import Tensors, read_pickled

# A weaker update is scaled up to this: the size of its output for an input of size 1, both as root mean squares.
# Otherwise one that is applied, but is early in its training, could vanish in a server's rounding.
_STRENGTH = 0.3
_RUNS_OF_EXPERTS, _LAYERS_FOR_EXPERTS = 8, 4
_FIRST_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
_LATENT_PAIR = (Role.LATENT_Q_DOWN, Role.LATENT_KV_DOWN)


@dataclass(frozen=True)
class Kind:
    """Modules that a server takes together, in all layers.

    Attributes:
        name: Their names within a layer.
        keys: Their tensors in the file.
        gain: What their scale is multiplied by, so that their effect shows.
        pieces: The same modules, with their sites.
        experts: If given, the other experts are made zeros.
    """

    name: str
    keys: Sequence[str]
    gain: float
    pieces: Sequence[tuple[Site, Piece]] = ()
    experts: range | None = None


class Probes:
    """The kinds of module among tensors that a server can load as they stand. They keep their keys and values.

    Attributes:
        whole: All its tensors, at their own scale.
        kinds: Those that are not all zeros.
    """

    def __init__(self, adapter: Adapter, tensors: Tensors, config: Mapping[str, Any]) -> None:
        self._adapter, self._tensors, self._config = adapter, tensors, config
        groups: dict[str, list[tuple[Site, Piece]]] = defaultdict(list)
        for site, piece in adapter.each_piece():
            groups[group_of(site)].append((site, piece))
        keys: dict[str, list[str]] = defaultdict(list)
        for key in self._tensors.infos:
            keys[_module_in(key)].append(key)
        self.whole = Kind("", list(self._tensors.infos), gain=1)
        self.kinds = [kind for pieces in groups.values() if (kind := _kind(pieces, keys))]

    @classmethod
    def of_file(cls, adapter: Adapter, weights: Path) -> Probes:
        """`adapter` is what was read from that file."""
        tensors = SafetensorsFile(weights) if weights.suffix == ".safetensors" else read_pickled(weights)
        return cls(adapter, tensors, read_config(weights.with_name(CONFIG_FILE)))

    @contextmanager
    def exported(self, kind: Kind, path: Path) -> Iterator[Export]:
        """One kind alone: in a new folder that is removed afterwards or, if the path is an upload's, in memory."""
        config = _scaled(self._config, kind.gain)
        if str(path).startswith(UPLOADED):
            yield Export(path, config, self._adapter, {key: self._read(key, kind) for key in kind.keys})
            return
        stacks = [Stack([key], self._tensors.infos[key], WEIGHTS_FILE) for key in kind.keys]
        blocks = [
            Block.of_tensors([stack], partial(map, partial(self._read, kind=kind), stack.names)) for stack in stacks
        ]
        metadata = self._tensors.metadata if isinstance(self._tensors, SafetensorsFile) else {}
        path.mkdir()
        try:
            write_safetensors(stage := Stage(path), {WEIGHTS_FILE: metadata}, blocks, None)
            stage.create(CONFIG_FILE, to_json(config))
            yield Export(path, config, self._adapter)
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def by_layer(self, kind: Kind) -> list[Kind]:
        """Its modules in each layer alone."""
        layers = dict.fromkeys(site.layer for site, _ in kind.pieces if site.layer is not None)
        parts = (self._in_layers(kind, [layer], f"{kind.name} in layer {layer}") for layer in layers)
        return [part for part in parts if part] if len(layers) > 1 else []

    def by_experts(self, kind: Kind) -> list[Kind]:
        """Runs of its experts alone, in a few layers. A prompt may never reach one particular expert of many."""
        count, layers = kind.pieces[0][0].experts, sorted({site.layer or 0 for site, _ in kind.pieces})
        some = self._in_layers(kind, layers[:: math.ceil(len(layers) / _LAYERS_FOR_EXPERTS)], kind.name)
        if not (count and some):
            return []
        trained = sum(piece.load_all(site).norms() for site, piece in some.pieces)
        step = math.ceil(count / _RUNS_OF_EXPERTS)
        runs = [range(start, min(start + step, count)) for start in range(0, count, step)]
        spelled = (f"{run.start}" if len(run) == 1 else f"{run.start} to {run[-1]}" for run in runs)
        return [
            replace(some, name=f"{kind.name} {numbers}", experts=run)
            for run, numbers in zip(runs, spelled, strict=True)
            if torch.as_tensor(trained)[run.start : run.stop].any()
        ]

    def _in_layers(self, kind: Kind, layers: Collection[int], name: str) -> Kind | None:
        keys: dict[str, list[str]] = defaultdict(list)
        for key in kind.keys:
            if (number := _FIRST_NUMBER.search(key)) and int(number[0]) in layers:
                keys[_module_in(key)].append(key)
        part = _kind([(site, piece) for site, piece in kind.pieces if site.layer in layers], keys)
        return part and replace(part, name=name)

    def _read(self, key: str, kind: Kind) -> torch.Tensor:
        values = self._tensors.read(key)
        if kind.experts is None:
            return values
        # A server may hold the outer factors of stacked experts once for all, so the inner ones are made zeros.
        firsts = {_module_in(piece.key) for site, piece in kind.pieces if site.role is Role.EXPERTS_IN}
        if (".lora_B" if values.ndim == 3 and _module_in(key) in firsts else ".lora_A") not in key:
            return values
        count, expert = kind.pieces[0][0].experts, split_expert(key)[1]
        numbers = range(count) if expert is None else [expert]  # an A of all experts has them one after the other
        is_kept = torch.tensor([number in kind.experts for number in numbers], device=values.device)
        return (values.reshape(len(numbers), -1) * is_kept[:, None]).reshape(values.shape)


def kinds_in(adapter: Adapter) -> set[str]:
    """The names of its modules within a layer, from shapes alone."""
    return {name for site, piece in adapter.each_piece() for name in _names(site, piece)}


def names_in(kind: Kind) -> set[str]:
    """Those of `kinds_in` that it has."""
    return {name for site, piece in kind.pieces for name in _names(site, piece)}


def group_of(site: Site) -> str:
    """Servers refuse half of a layer's experts, and SGLang half of the latent pair."""
    if site.experts or site.role in _LATENT_PAIR:
        return site.name_in_layer("")
    return site.name_in_layer(site.leaf)


def _module_in(key: str) -> str:
    """The same for both factors, in every layer and expert."""
    return re.sub(r"\.\d+(?=\.)", "", key).partition(".lora_")[0]


def _kind(pieces: Sequence[tuple[Site, Piece]], keys: Mapping[str, Sequence[str]]) -> Kind | None:
    strengths = [(site, piece, _strength(site, piece)) for site, piece in pieces]
    names = [name for site, piece, strength in strengths if strength for name in _names(site, piece)]
    if not names:
        return None
    modules = dict.fromkeys(_module_in(piece.key) for _, piece in pieces)
    gain = max(1.0, _STRENGTH / max(strength for _, _, strength in strengths))
    return Kind(" + ".join(dict.fromkeys(names)), [key for module in modules for key in keys[module]], gain, pieces)


def _strength(site: Site, piece: Piece) -> float:
    return float(piece.load_all(site).norms().max()) / math.sqrt(piece.layout.rows)


def _names(site: Site, piece: Piece) -> list[str]:
    if site.experts:
        return [site.name_in_layer("").rstrip(".")]
    return [site.name_in_layer(leaf) for leaf in site.leaves(piece.layout)]


def _scaled(config: Mapping[str, Any], gain: float) -> dict[str, Any]:
    scaled = {**config, "lora_alpha": config["lora_alpha"] * gain}
    if alphas := config.get("alpha_pattern"):
        scaled["alpha_pattern"] = {pattern: alpha * gain for pattern, alpha in alphas.items()}
    return scaled
