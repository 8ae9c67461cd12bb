"""ART's file seen with transformers' names and sizes."""

from __future__ import annotations

from collections.abc import Sequence

from ....common.arrays import bytes_of
from ....common.lazy import torch
from ....errors import LoraBridgeError
from ....models.site import Role
from ....models.spec import ModelSpec
from ....storage.tensors import Info, Tensors
from ...peft.names import factor_keys
from .handlers import Handler, keys_are_values
from .names import DOWN_A, DOWN_B, GATE_UP_A, GATE_UP_B, KEYS, VALUES, is_experts_key


class ArtTensors:
    """A `Tensors` without what ART adds: its own name for experts, copies of the keys' factors, and padding."""

    def __init__(self, file: Tensors, spec: ModelSpec, handler: Handler) -> None:
        self._file = file
        # Our names take any prefix, and `attn` too. Only a rename that adds a parent module needs undoing.
        self._renames = {} if handler.takes_plain_names else handler.renames
        self._copies = _copies_of_keys(file, spec, handler)
        self._shapes = _unpadded_shapes(spec, handler)
        copies = set(self._copies.values())
        self._stored = {self._plain(key): key for key in file.infos if key not in copies}
        if len(self._stored) + len(copies) < len(file.infos):
            raise LoraBridgeError("the file has the experts under both ART's and transformers' names", "Save it again.")
        self.infos = {key: self._info(stored) for key, stored in self._stored.items()}

    def stored_key(self, key: str) -> str:
        """The file's own key."""
        return self._stored.get(key, key)

    def stack(self, keys: Sequence[str]) -> torch.Tensor:
        """Tensors of one shape and dtype, along a new first axis."""
        stored = [self._stored[key] for key in keys]
        values = self._file.stack(stored)
        for key, own in zip(stored, values, strict=True) if self._copies else ():
            if key in self._copies and bytes_of(self._file.read(self._copies[key])) != bytes_of(own):
                problem = f"{self._copies[key]} is no copy of {KEYS}, though this layer's keys are its values"
                raise LoraBridgeError(problem, "ART saves them equal, so the file was changed. Save it again.")
        rows, columns = self.infos[keys[0]].shape[-2:] if values.ndim == 3 else values.shape[-2:]
        if values.shape[-2:] == (rows, columns):
            return values
        blocks = 2 if keys[0].endswith(GATE_UP_B) else 1  # gate and up are each padded
        return torch.cat([block[:, : rows // blocks, :columns] for block in values.chunk(blocks, 1)], 1)

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """One tensor, or a run of its first axis."""
        stored = self._stored[key]
        if stored not in self._copies and self.infos[key] == self._file.infos[stored]:
            return self._file.read(stored, rows)
        whole = self.stack([key])[0]
        return whole if rows is None else whole[rows.start : rows.stop]

    def _plain(self, key: str) -> str:
        for plain, own in self._renames.items():
            key = key.replace(own, plain, 1)
        return key

    def _info(self, key: str) -> Info:
        info = self._file.infos[key]
        for ending, (axis, padded, size) in self._shapes.items():
            if key.endswith(ending) and is_experts_key(key) and len(info.shape) == 2 and info.shape[axis] == padded:
                return Info(info.dtype, (size, info.shape[1]) if axis == 0 else (info.shape[0], size))
        return info


def _copies_of_keys(file: Tensors, spec: ModelSpec, handler: Handler) -> dict[str, str]:
    """For each factor of attention's keys, the key of its copy."""
    copies: dict[str, str] = {}
    for site in filter(keys_are_values, spec.sites):
        of_keys, of_values = (factor_keys(handler.name(site, leaf)) for leaf in (KEYS, VALUES))
        copies |= dict(zip(of_keys, of_values, strict=True))
    return {key: copy for key, copy in copies.items() if key in file.infos and copy in file.infos}


def _unpadded_shapes(spec: ModelSpec, handler: Handler) -> dict[str, tuple[int, int, int]]:
    """By the ending of one expert's key: the axis that ART's modules pad, its size there, and its true size."""
    site = next((site for site in spec.sites if site.role is Role.EXPERTS_OUT), None)
    if site is None:
        return {}
    hidden, width = site.outputs.rows, site.inputs
    padded_hidden, padded_width = handler.padded(hidden, width)
    shapes = {
        GATE_UP_A: (1, padded_hidden, hidden),
        GATE_UP_B: (0, 2 * padded_width, 2 * width),
        DOWN_A: (1, padded_width, width),
        DOWN_B: (0, padded_hidden, hidden),
    }
    return {ending: (axis, padded, size) for ending, (axis, padded, size) in shapes.items() if padded != size}
