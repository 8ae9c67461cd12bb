"""Places in repositories on the Hugging Face Hub, and telling their names from local paths."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath, PurePosixPath

from ..common.errors import FileError, FindingKind, LoraBridgeError, UsageError
from .buckets import BUCKET_SCHEMES, BucketPlace, parse_url
from .documents import read_bounded
from .places import LocalPlace, Place, files_under, local_path

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/(?!\.\.?(?:[/@]|$))[^/@]+)*)/?(?:@([\w./-]+))?", re.ASCII)
_IN_CACHE = re.compile(r"/models--([^/]+)/snapshots/([^/]+)$")
_WITHOUT_OWNER = re.compile(r"(\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


class RecordedName(str):
    """A name that a trainer loaded a model by. Unlike a typed one, it may be a hub id with no owner, such as "gpt2"."""


@dataclass
class Repository:
    """`owner/name[@revision]` on the Hub. `label` is how an error speaks of it."""

    label: str
    name: str
    revision: str | None
    _root: Path | None = None

    @property
    def root(self) -> Path:
        """Its folder in the cache."""
        return self._root or self.fetch([])

    def fetch(self, files: Iterable[PurePosixPath]) -> Path:
        """Download those of these files that exist, and give the repository's root in the cache."""
        wanted = sorted({*files}.intersection(self.files))
        root = self._snapshot([glob.escape(str(file)) for file in wanted])
        # On an error from the Hub, the client hands back whatever it has in its cache, and does not say so.
        if self.commit not in (None, root.name) or not all((root / file).exists() for file in wanted):
            problem = f"{self.label} changed on the Hub while it was fetched, or the Hub stopped answering"
            raise LoraBridgeError(problem, "Try again.", kind=FindingKind.STORAGE)
        self._root = root
        return root

    @cached_property
    def commit(self) -> str | None:
        """What the revision means now. None if the user works offline."""
        import huggingface_hub

        try:
            return huggingface_hub.HfApi().repo_info(self.name, revision=self.revision).sha
        except huggingface_hub.errors.OfflineModeIsEnabled:
            return None
        except Exception as error:  # the client's errors have no common base
            raise self._not_served(error) from error

    @cached_property
    def files(self) -> frozenset[PurePosixPath]:
        """All that it has. If the user works offline, these are only the ones in the cache."""
        import huggingface_hub

        if self.commit is None:
            return frozenset(files_under(self._snapshot([])))
        try:
            names = huggingface_hub.HfApi().list_repo_files(self.name, revision=self.commit)
        except Exception as error:
            raise self._not_served(error) from error
        return frozenset(map(PurePosixPath, names))

    @cached_property
    def folders(self) -> Mapping[PurePosixPath, set[str]]:
        """The names in each of its folders."""
        folders: dict[PurePosixPath, set[str]] = {PurePosixPath(): set()}
        for file in self.files:
            for entry in (file, *file.parents[:-1]):
                folders.setdefault(entry.parent, set()).add(entry.name)
        return folders

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Those of the model in the repository's root, from its files' headers. Empty if the Hub does not tell."""
        import huggingface_hub

        try:
            found = huggingface_hub.HfApi().get_safetensors_metadata(self.name, revision=self.revision)
        except Exception:
            return {}
        return {
            key: tuple(tensor.shape) for file in found.files_metadata.values() for key, tensor in file.tensors.items()
        }

    def _snapshot(self, patterns: list[str]) -> Path:
        import huggingface_hub

        offline = self.commit is None
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self.revision, allow_patterns=patterns, local_files_only=offline
                )
            )
        except Exception as error:
            raise self._not_served(error) from error

    def _not_served(self, error: Exception) -> LoraBridgeError:
        return LoraBridgeError(
            f"{self.label} is no local path, and the Hub did not serve it ({type(error).__name__})",
            "Check the name, your login and the network, or give a local folder.",
            "With HF_HUB_OFFLINE=1, what is in the cache is used, though it may be out of date.",
            kind=FindingKind.STORAGE,
        )


class HubPlace(Place):
    """A file or a folder in a repository, at the path `inner`."""

    is_remote = True

    def __init__(self, repository: Repository, inner: PurePosixPath) -> None:
        super().__init__(inner)
        self.repository, self.inner = repository, inner

    def __str__(self) -> str:
        revision = f"@{self.repository.revision}" if self.repository.revision else ""
        return f"{self.repository.name / self.inner}{revision}"

    def __truediv__(self, name: str | PurePath) -> Place:
        return HubPlace(self.repository, self.inner / name)

    @property
    def parent(self) -> Place:
        """Nothing lies outside the repository."""
        return HubPlace(self.repository, self.inner.parent)

    @property
    def path(self) -> Path:
        """In the Hub's cache."""
        return self.repository.root / self.inner

    def is_file(self) -> bool:
        """By the repository's listing."""
        return self.inner in self.repository.files

    def is_dir(self) -> bool:
        """The Hub has no empty folders."""
        return self.inner in self.repository.folders

    def names(self) -> list[str]:
        """By the repository's listing."""
        return sorted(self.repository.folders.get(self.inner, ()))

    def fetch(self, files: Iterable[Place]) -> None:
        """All in one download."""
        wanted = [PurePosixPath(file.location) for file in files if file.is_file()]
        if wanted:
            self.repository.fetch(wanted)

    def is_listed_whole(self) -> bool:
        """False if the user works offline."""
        return self.repository.commit is not None


def locate_existing(name: str | os.PathLike[str], what: str) -> Place:
    """As `locate`, but it raises for a subfolder that the repository lacks."""
    place = locate(name, what)
    if not place.exists():
        where = "that repository" if place.is_listed_whole() else "the cache, and you work offline"
        problem = f"{what} {name} is no local path, and {place.location} is not in {where}"
        raise FileError(problem, "Check the subfolder and the revision, or give a local folder.")
    return place


def locate(name: str | os.PathLike[str], what: str) -> Place:
    """The place that a URL or a path names, or else a hub id. Nothing is fetched."""
    if url := parse_url(name):
        if isinstance(name, RecordedName) and url.scheme not in BUCKET_SCHEMES:
            raise UsageError(f"{what} is at {url}, and only a bucket's URL is followed from a file")
        if url.status() is None:
            raise FileError(f"{what} {url} does not exist", "Check the URL, and the credentials for it.")
        return BucketPlace(url)
    path = local_path(name)
    if os.path.exists(path):
        return LocalPlace(_snapshot_in(path) or path)
    if isinstance(name, RecordedName) and (bare := _WITHOUT_OWNER.fullmatch(name)):
        return HubPlace(Repository(f"{what} {name}", bare[1], bare[2]), PurePosixPath())
    match = _HUB_ID.fullmatch(name) if isinstance(name, str) else None
    if not match or os.path.isdir(path.parts[0]):  # a mistyped local path is not sent to the Hub
        advice = "Give a folder, a file, a URL or a hub id (owner/name, or owner/name/subfolder)."
        raise FileError(f"{what} {name} does not exist", advice)
    return HubPlace(Repository(f"{what} {name}", match[1], match[3]), PurePosixPath(match[2].lstrip("/")))


def _snapshot_in(root: Path) -> Path | None:
    """If this is a repository's root in the Hub's cache: the folder of its main branch, or else its only one."""
    if not (root.absolute().name.startswith("models--") and (root / "snapshots").is_dir()):
        return None
    main, snapshots = root / "refs" / "main", sorted((root / "snapshots").iterdir())
    commit = read_bounded(main, 4096).decode(errors="replace").strip() if main.is_file() else None
    snapshots = [folder for folder in snapshots if folder.name == commit] or snapshots
    if len(snapshots) > 1:
        problem = f"{root} has {len(snapshots)} revisions, and none is marked as the main one"
        raise FileError(problem, f"Name one, such as {snapshots[0]}.")
    return snapshots[0] if snapshots else None


def locate_file(name: str | os.PathLike[str], file: str, what: str, also: str) -> Path:
    """The file that `name` is, or the `file` in that folder. Nothing else is fetched but `also`, if it is there."""
    place = locate(name, what)
    wanted = place if place.is_file() else place / file
    if place.is_remote and not wanted.is_file():
        raise FileError(f"{what} {name} has no {file}", "Check the subfolder, or give a local folder.")
    place.fetch([wanted, place / also])
    return wanted.path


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
