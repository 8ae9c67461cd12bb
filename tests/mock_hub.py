"""An imitation of the Hub's routes, behind the real client. Requests are answered in memory, and reach no socket."""

import contextlib
import hashlib
import re
from pathlib import Path
from unittest.mock import patch

import httpx2
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

_ROUTE = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class MockHub:
    def __init__(self):
        self.commits, self.fetched, self.failure = {}, set(), None

    def upload(self, name, folder, revision="main"):
        """As git does, it keeps a link as a file with its target."""
        files = {
            path.relative_to(folder).as_posix(): bytes(path.readlink()) if path.is_symlink() else path.read_bytes()
            for path in Path(folder).rglob("*")
            if path.is_symlink() or path.is_file()
        }
        commit = _hash(f"{name} {len(self.commits)}".encode())
        self.commits[name, revision] = self.commits[name, commit] = commit, files
        return name

    def answer(self, request):
        """`failure` is an error to raise, or a status to answer with."""
        if isinstance(self.failure, Exception):
            raise self.failure
        if self.failure:
            return httpx2.Response(self.failure)
        route = _ROUTE.fullmatch(request.url.path)
        if not route or (route[1], route[3] or "main") not in self.commits:
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        commit, files = self.commits[route[1], route[3] or "main"]
        if route[2] in (None, "revision"):
            return httpx2.Response(200, json={"id": route[1], "sha": commit})
        if route[2] == "tree":
            tree = [{"type": "file", "path": name, "size": len(v), "oid": _hash(v)} for name, v in files.items()]
            return httpx2.Response(200, json=tree)
        self.fetched.add(route[4])
        data = files[route[4]]
        headers = {"X-Repo-Commit": commit, "ETag": _hash(data), "Content-Length": str(len(data))}
        return httpx2.Response(200, headers=headers, content=data if request.method == "GET" else b"")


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
