"""A path on this machine, or a place in a repository on the Hugging Face Hub."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..errors import LoraBridgeError
from .paths import files_under, local_path

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/(?!\.\.?(?:[/@]|$))[^/@]+)*)/?(?:@([\w./-]+))?", re.ASCII)
_IN_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)$")
_WITHOUT_OWNER = re.compile(r"(\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


class RecordedName(str):
    """A name that a trainer loaded a model by. Unlike a typed one, it may be a hub id with no owner, such as "gpt2"."""


class Listing(NamedTuple):
    """A repository's files. If the user works offline, these are only the ones in the cache."""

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
        found = self._listing
        if self.inner.parts and not any(file.is_relative_to(self.inner) for file in found.files):
            where = "the cache, and you work offline" if found.from_cache else "that repository"
            problem = f"{self.label} is no local path, and {self.inner} is not in {where}"
            raise LoraBridgeError(problem, "Check the subfolder and the revision, or give a local folder.")
        return found

    def fetch(self, files: Iterable[PurePosixPath]) -> Path:
        """Download those of these files that exist, and give the repository's root in the cache."""
        wanted = sorted({*files}.intersection(self._listing.files))
        root = self._snapshot([glob.escape(str(file)) for file in wanted])
        # On an error from the Hub, the client hands back whatever it has in its cache, and does not say so.
        if self._commit not in (None, root.name) or not all((root / file).exists() for file in wanted):
            problem = f"{self.label} changed on the Hub while it was fetched, or the Hub stopped answering"
            raise LoraBridgeError(problem, "Try again.")
        return root

    @cached_property
    def _commit(self) -> str | None:
        """What the revision means now. None if the user works offline."""
        import huggingface_hub

        try:
            return huggingface_hub.HfApi().repo_info(self.repository, revision=self.revision).sha
        except huggingface_hub.errors.OfflineModeIsEnabled:
            return None
        except Exception as error:  # the client's errors have no common base
            raise self._not_served(error) from error

    @cached_property
    def _listing(self) -> Listing:
        import huggingface_hub

        if self._commit is None:
            return Listing(files_under(self._snapshot([])), from_cache=True)
        try:
            names = huggingface_hub.HfApi().list_repo_files(self.repository, revision=self._commit)
        except Exception as error:
            raise self._not_served(error) from error
        return Listing([PurePosixPath(name) for name in names])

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

    def _snapshot(self, patterns: list[str]) -> Path:
        import huggingface_hub

        offline = self._commit is None
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.repository, revision=self.revision, allow_patterns=patterns, local_files_only=offline
                )
            )
        except Exception as error:
            raise self._not_served(error) from error

    def _not_served(self, error: Exception) -> LoraBridgeError:
        return LoraBridgeError(
            f"{self.label} is no local path, and the Hub did not serve it ({type(error).__name__})",
            "Check the name, your login and the network, or give a local folder.",
            "With HF_HUB_OFFLINE=1, what is in the cache is used, though it may be out of date.",
        )


def locate(name: str | os.PathLike[str], what: str) -> Path | HubPath:
    """The path itself if it exists, and otherwise the place on the Hub that it names. Nothing is fetched."""
    path = local_path(name)
    if os.path.exists(path):
        return path
    if isinstance(name, RecordedName) and (bare := _WITHOUT_OWNER.fullmatch(name)):
        return HubPath(f"{what} {name}", bare[1], PurePosixPath(), bare[2])
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if not match or os.path.isdir(path.parts[0]):  # a mistyped local path is not sent to the Hub
        advice = "Give a folder, a file, or a hub id (owner/name, or owner/name/subfolder)."
        raise LoraBridgeError(f"{what} {name} does not exist", advice)
    return HubPath(f"{what} {name}", match[1], PurePosixPath(match[2].lstrip("/")), match[3])


def locate_file(name: str | os.PathLike[str], file: str, what: str, also: str) -> Path:
    """The file that `name` is, or the `file` in that folder. Nothing else is fetched but `also`, if it is there."""
    place = locate(name, what)
    if isinstance(place, Path):
        return place / file if place.is_dir() else place
    candidates = [place.inner, place.inner / file]
    root = place.fetch([*candidates, place.inner / also])
    if found := next((root / inner for inner in candidates if (root / inner).is_file()), None):
        return found
    raise LoraBridgeError(f"{place.label} has no {file} on the Hub", "Check the subfolder, or give a local folder.")


def hub_id_of(folder: Path) -> str | None:
    """`owner/name@commit`, if this is a repository's folder in the Hub's cache."""
    match = _IN_CACHE.search(folder.as_posix())
    return f"{match[1].replace('--', '/')}@{match[2]}" if match else None


def is_hub_id(name: str) -> bool:
    """Whether a recorded name has the form of one, and is no folder here."""
    return bool(_HUB_ID.fullmatch(name) or _WITHOUT_OWNER.fullmatch(name)) and not os.path.exists(name)


def names_subfolder(name: str) -> bool:
    """Whether this is a hub id with a subfolder, which other tools do not take."""
    match = _HUB_ID.fullmatch(name)
    return bool(match and match[2]) and not os.path.exists(name)
