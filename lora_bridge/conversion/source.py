"""An adapter on disk that is about to be read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..adapter import Origin
from ..errors import LoraBridgeError
from ..storage.documents import read_config
from ..storage.raw import unchanged
from .base_model import as_dict, find_base
from .options import ConfigLike, ReadOptions
from .reading import Reading

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"


@dataclass(frozen=True)
class Source:
    """What a format's reader is given.

    Attributes:
        given: The folder or file that the user named.
        found: What the format's `detect` made of that.
        options: What the user has stated.
        config: What the user gave in the place of the adapter's config.
        one_of_several: The options serve other adapters too, and so only fill in what this one does not state.
        notes: How `found` was chosen, if that is worth saying.
        last_steps: As for a `Reading`.
    """

    given: Path
    found: Path
    options: ReadOptions
    config: ConfigLike | None = None
    one_of_several: bool = False
    notes: Sequence[str] = ()
    last_steps: Sequence[Callable[[Reading], None]] = ()

    @property
    def folder(self) -> Path:
        """The adapter's."""
        return self.found if self.found.is_dir() else self.found.parent

    @contextmanager
    def adapter_config(self) -> Iterator[dict[str, Any]]:
        """Open the weights within this. If the config has changed by then, they may not be its own, and it raises."""
        path = self.folder / CONFIG_FILE
        if self.config is None and not path.exists():
            advice = "It holds the rank and alpha, which are never guessed. Copy it from the training run."
            raise LoraBridgeError(f"{self.folder} has no {CONFIG_FILE}", advice)
        with unchanged(path):
            yield read_config(path) if self.config is None else as_dict(self.config)

    def start_reading(self, config: Mapping[str, Any], of_one_file: bool = True) -> Reading:
        """Find the base model, which `config` names unless the options do."""
        base = find_base(self.options.get("model"), config, self.folder)
        origin = Origin(self.given, self.folder, self.found if of_one_file else None, base.folder)
        reading = Reading(base, self.options, origin, self.one_of_several)
        reading.last_steps += self.last_steps
        for note in self.notes:
            reading.note(note)
        return reading


def unused_config(source: str) -> str:
    """The note for a config that was given with a source that has its own settings."""
    return f"`config` has no effect on {source}, which has its own settings"
