"""A path on this machine, or a place in a repository on the Hugging Face Hub."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import LoraBridgeError

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/(?!\.\.?(?:[/@]|$))[^/@]+)*)/?(?:@([\w./-]+))?", re.ASCII)
_WITHOUT_OWNER = re.compile(r"(\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


class RecordedName(str):
    """A name that a trainer loaded a model by. Unlike a typed one, it may be a hub id with no owner, such as "gpt2"."""


class Listing(NamedTuple):
    """A repository's files. If the Hub could not be asked, these are only the ones in the cache."""

    files: list[PurePosixPath]
    from_cache: bool = False


@dataclass(frozen=True)
class HubPath:
    """`owner/name[/subfolder][@revision]`.

    Attributes:
        label: How an error speaks of it.
        inner: The folder or file within the repository.
    """

    label: str
    repository: str
    inner: PurePosixPath
    revision: str | None

    def listing(self) -> Listing:
        """The files of the whole repository, if `inner` is there."""
        import huggingface_hub

        try:
            api = huggingface_hub.HfApi()
            # With no network this fails at once, where listing would try again for half a minute.
            commit = api.repo_info(self.repository, revision=self.revision).sha
            names = api.list_repo_files(self.repository, revision=commit)
            found = Listing([PurePosixPath(name) for name in names])
        except Exception as error:  # the client's errors have no common base
            try:
                root = self._snapshot([], cached_only=True)
            except Exception:
                raise self._not_served(error) from error
            found = Listing([PurePosixPath(p.relative_to(root)) for p in root.rglob("*") if p.is_file()], True)
        if self.inner.parts and not any(file.is_relative_to(self.inner) for file in found.files):
            where = "the cache, and the Hub did not answer" if found.from_cache else "that repository"
            problem = f"{self.label} is no local path, and {self.inner} is not in {where}"
            raise LoraBridgeError(problem, "Check the subfolder and the revision, or give a local folder.")
        return found

    def fetch(self, files: Iterable[PurePosixPath]) -> Path:
        """Download those of these files that exist, and give the repository's root in the cache."""
        try:
            return self._snapshot(sorted(glob.escape(str(file)) for file in files))
        except Exception as error:
            raise self._not_served(error) from error

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the model in the repository's root, from its files' headers. Empty if the Hub does not tell."""
        import huggingface_hub

        if self.inner.parts:
            return {}
        try:
            found = huggingface_hub.HfApi().get_safetensors_metadata(self.repository, revision=self.revision)
        except Exception:
            return {}
        return {key: tuple(own.shape) for file in found.files_metadata.values() for key, own in file.tensors.items()}

    def _snapshot(self, patterns: list[str], cached_only: bool = False) -> Path:
        import huggingface_hub

        return Path(
            huggingface_hub.snapshot_download(
                self.repository, revision=self.revision, allow_patterns=patterns, local_files_only=cached_only
            )
        )

    def _not_served(self, error: Exception) -> LoraBridgeError:
        return LoraBridgeError(
            f"{self.label} is no local path, and the Hub did not serve it ({type(error).__name__})",
            "Check the name, your login and the network, or give a local folder.",
        )


def locate(name: str | os.PathLike[str], what: str) -> Path | HubPath:
    """The path itself if it exists, and otherwise the place on the Hub that it names. Nothing is fetched."""
    path = Path(os.path.expanduser(name))
    if os.path.exists(path):
        return path
    if isinstance(name, RecordedName) and (bare := _WITHOUT_OWNER.fullmatch(name)):
        return HubPath(f"{what} {name}", bare[1], PurePosixPath(), bare[2])
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if not match or os.path.isdir(path.parts[0]):  # a mistyped local path is not sent to the Hub
        advice = "Give a folder, a file, or a hub id (owner/name, or owner/name/subfolder)."
        raise LoraBridgeError(f"{what} {name} does not exist", advice)
    return HubPath(f"{what} {name}", match[1], PurePosixPath(match[2].lstrip("/")), match[3])


def locate_file(name: str | os.PathLike[str], file: str, what: str) -> Path:
    """The file that `name` is, or the `file` in that folder. Nothing else is fetched."""
    place = locate(name, what)
    if isinstance(place, Path):
        return place / file if place.is_dir() else place
    candidates = [place.inner, place.inner / file]
    root = place.fetch(candidates)
    if found := next((root / inner for inner in candidates if (root / inner).is_file()), None):
        return found
    raise LoraBridgeError(f"{place.label} has no {file} on the Hub", "Check the subfolder, or give a local folder.")


def names_subfolder(name: str) -> bool:
    """Whether this is a hub id with a subfolder, which other tools do not take."""
    match = _HUB_ID.fullmatch(name)
    return bool(match and match[2]) and not os.path.exists(name)
