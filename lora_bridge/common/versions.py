"""Releases of other tools."""

import re

Version = tuple[int, int, int]


def parse_version(stamp: object) -> Version | None:
    """The numbers of a release: `0.18.2.dev0@1a2b3c` is (0, 18, 2)."""
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?", stamp.strip()) if isinstance(stamp, str) else None
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


def installed_version(package: str) -> str | None:
    """The release of a package in this environment. It is not imported."""
    import importlib.metadata

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def installed_transformers() -> int:
    """4 or 5. A later one is taken to be like 5."""
    return min((parse_version(installed_version("transformers")) or (5,))[0], 5)


def dotted(version: Version) -> str:
    """A release as its users write it."""
    return ".".join(map(str, version))
