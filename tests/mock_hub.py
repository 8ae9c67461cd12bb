"""An imitation of the Hub's routes, behind the real client. Requests are answered in memory, and reach no socket."""

import base64
import contextlib
import hashlib
import json
import re
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qs

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

_ROUTE = re.compile(
    r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info|preupload|commit)/([^/]+)/?(.*))?"
)


class MockHub:
    def __init__(self):
        self.commits, self.fetched, self.failure, self.is_private = {}, set(), None, {}

    def upload(self, name, folder, revision="main"):
        """As git does, it keeps a link as a file with its target."""
        files = {
            path.relative_to(folder).as_posix(): bytes(path.readlink()) if path.is_symlink() else path.read_bytes()
            for path in Path(folder).rglob("*")
            if path.is_symlink() or path.is_file()
        }
        return self._commit(name, files, revision)

    def _commit(self, name, files, revision="main"):
        commit = _hash(f"{name} {len(self.commits)}".encode())
        self.commits[name, revision] = self.commits[name, commit] = commit, files
        return name

    def answer(self, request):
        """`failure` is an error to raise, or a status to answer with."""
        if isinstance(self.failure, Exception):
            raise self.failure
        if self.failure:
            return httpx2.Response(self.failure)
        if request.url.path == "/api/validate-yaml":
            return httpx2.Response(200, json={})
        if request.url.path == "/api/repos/create":
            return self._create(json.loads(request.read()))
        route = _ROUTE.fullmatch(request.url.path)
        if not route or (route[1], route[3] or "main") not in self.commits:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        commit, files = self.commits[route[1], route[3] or "main"]
        if route[2] in (None, "revision"):
            return httpx2.Response(200, json={"id": route[1], "sha": commit})
        if route[2] == "tree":
            is_recursive, folder = request.url.params.get("recursive", "").lower() == "true", Path(route[4])
            paths = [
                path for path in _entries(files) if folder == path.parent or (is_recursive and folder in path.parents)
            ]
            missing = httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound"})
            return (
                httpx2.Response(200, json=[_entries(files)[path] for path in paths])
                if paths or not route[4]
                else missing
            )
        if route[2] == "paths-info":
            asked = map(Path, parse_qs(request.read().decode())["paths"])
            return httpx2.Response(200, json=[_entries(files)[path] for path in asked if path in _entries(files)])
        if route[2] == "preupload":
            modes = [
                file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(request.read())["files"]
            ]
            return httpx2.Response(200, json={"files": modes})
        if route[2] == "commit":
            return self._change(route[1], dict(files), map(json.loads, request.read().splitlines()))
        self.fetched.add(route[4])
        data = files[route[4]]
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            return httpx2.Response(206, content=data[int(asked[1]) : int(asked[2]) + 1])
        headers = {"X-Repo-Commit": commit, "ETag": _hash(data), "Content-Length": str(len(data))}
        return httpx2.Response(200, headers=headers, content=data if request.method == "GET" else b"")

    def _create(self, fields):
        name = f"{fields['organization']}/{fields['name']}"
        exists = (name, "main") in self.commits
        if not exists:
            self.is_private[self._commit(name, {".gitattributes": b""})] = (
                fields.get("private") or fields.get("visibility") == "private"
            )
        return httpx2.Response(409 if exists else 200, json={"url": f"{constants.ENDPOINT}/{name}"})

    def _change(self, name, files, operations):
        for operation in operations:
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        commit = self.commits[self._commit(name, files), "main"][0]
        return httpx2.Response(
            200, json={"commitUrl": f"{constants.ENDPOINT}/{name}/commit/{commit}", "commitOid": commit}
        )


def _entries(files):
    folders = {
        folder: {"type": "directory", "path": str(folder), "oid": "0"}
        for name in files
        for folder in Path(name).parents[:-1]
    }
    return folders | {
        Path(name): {"type": "file", "path": name, "size": len(v), "oid": _hash(v)} for name, v in files.items()
    }


def _hash(data):
    return hashlib.sha1(data).hexdigest()


@contextlib.contextmanager
def serving(cache):
    """The client stays in offline mode: only its own hook, which this client lacks, enforces that."""
    hub = MockHub()
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub.answer)))
    try:
        with patch.object(constants, "HF_HUB_CACHE", str(cache)):
            yield hub
    finally:
        huggingface_hub.set_client_factory(_http.default_client_factory)
