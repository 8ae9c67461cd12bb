"""JSON and YAML from files that we do not trust."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import msgspec

from ..common import limits
from ..common.errors import FileError, LimitError, LoraBridgeError
from .files import SourceFile

_RESAVE = "The file is damaged or incomplete: copy or save it again."


def read_bounded(path: Path, most: int) -> bytes:
    """The bytes of a regular file of at most this size."""
    if not path.is_file():  # a pipe would block
        raise FileError(f"{path} is missing, or is not a file")
    file = SourceFile(path)
    if file.size > most:
        raise LimitError(f"{path} is larger than the limit of {most:,} bytes", _RESAVE)
    return bytes(file.bytes_at(0, file.size))


def parse_json(data: bytes, origin: object, **options: Any) -> dict[str, Any]:
    """One JSON object, in UTF-8, -16 or -32, with or without a byte order mark."""
    if len(data) > limits.CONTAINERS and data.count(b"[") + data.count(b"{") > limits.CONTAINERS:
        raise LimitError(f"{origin} has more than the limit of {limits.CONTAINERS:,} lists and objects", _RESAVE)
    try:
        document = json.loads(data, **options)
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        raise FileError(f"{origin} is not valid JSON: {error}", _RESAVE) from None
    if not isinstance(document, dict):
        raise FileError(f"{origin} holds a {type(document).__name__}, not a JSON object", _RESAVE)
    return document


def split_entries(data: bytes | bytearray, origin: object, fields: int) -> dict[str, msgspec.Raw]:
    """A header or a manifest, with each tensor's entry left as text: parsing them one by one is most of the cost.

    `fields` is the most that an entry has.
    """
    if data.count(b":") > (1 + fields) * limits.TENSORS:
        raise LimitError(f"{origin} has more entries than the limit of {limits.TENSORS:,} tensors", _RESAVE)
    try:
        return msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    except RecursionError:
        raise _too_deep(origin) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise FileError(f"{origin} is not a valid JSON object: {error}", _RESAVE) from None


def read_table(path: Path) -> dict[str, Any]:
    """An index: large, written by a program, and checked entry by entry by its reader."""
    return parse_json(read_bounded(path, limits.DOCUMENT_BYTES), path)


def read_config(path: Path) -> dict[str, Any]:
    """A file that people edit, where a key given twice is a likely and silent mistake."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if fields.setdefault(key, value) is not value and fields[key] != value:
                raise _twice(path, key)
        return fields

    document = parse_json(read_bounded(path, limits.CONFIG_BYTES), path, object_pairs_hook=unambiguous)
    level: list[Any] = [document]
    for _ in range(limits.NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise _too_deep(path)
    return document


def read_yaml(path: Path) -> dict[str, Any]:
    """A file of settings."""
    return parse_yaml(read_bounded(path, limits.YAML_BYTES), path)


def parse_yaml(data: bytes, path: Path) -> dict[str, Any]:
    """Plain data only: a tagged value is never constructed, and reads as null."""
    import yaml

    class Loader(yaml.SafeLoader):
        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            # Merge keys copy, so a few lines of them can ask for gigabytes.
            if any(key.tag == "tag:yaml.org,2002:merge" for key, _ in node.value):
                raise ValueError("merge keys (<<) are not supported")
            seen: dict[tuple[str, str], object] = {}
            for key, value in node.value:
                content = value.value if isinstance(value, yaml.ScalarNode) else value
                if isinstance(key, yaml.ScalarNode) and seen.setdefault((key.tag, key.value), content) != content:
                    raise _twice(path, key.value)

    Loader.add_multi_constructor("", lambda *_: None)
    try:
        depth = 0
        for event in yaml.parse(data, Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > limits.NESTING:
                raise _too_deep(path)
        document = yaml.load(data, Loader)
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError, TypeError) as error:
        raise FileError(f"{path} is not valid YAML: {' '.join(str(error).split())}", _RESAVE) from None
    if not isinstance(document, dict):
        raise FileError(f"{path} holds no YAML mapping", _RESAVE)
    return document


def to_json(document: object) -> bytes:
    """The document as JSON, as we write every config."""
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"


def _twice(path: Path, key: str) -> LoraBridgeError:
    return FileError(f"{path} gives {key} twice, with different values", "Remove one of them.")


def _too_deep(origin: object) -> LoraBridgeError:
    return LimitError(f"{origin} nests deeper than the limit of {limits.NESTING} levels", _RESAVE)
