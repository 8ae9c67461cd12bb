"""Requests to one URL, and to no other: proxies are not used, and redirects are not followed."""

from __future__ import annotations

import functools
import json
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec

from ..common.errors import ErrorOfOneKind, FindingKind, ServerError, UsageError
from ..common.messages import option

if TYPE_CHECKING:
    import ssl


T = TypeVar("T")

API_KEY = "LORA_BRIDGE_API_KEY"
ADMIN_KEY = "SGLANG_ADMIN_API_KEY"  # SGLang's own clients read this one too
DEFAULT_TIMEOUT = 120
_LONGEST_TIMEOUT = 86_400
_LONGEST_QUOTE = 600


class NoAnswer(ErrorOfOneKind):
    """The server did not answer, so what it did with the request is unknown."""

    kind = FindingKind.UNREACHABLE


@dataclass(frozen=True)
class Answer:
    """What came back from `url`."""

    url: str
    status: int
    body: bytes

    @property
    def ok(self) -> bool:
        """Whether the server did what was asked."""
        return self.status == HTTPStatus.OK

    def parse(self, shape: type[T]) -> T:
        """The body as JSON of this shape."""
        advice = "Give the server's own URL. These routes are those of vLLM 0.24 to 0.36 and SGLang 1.0."
        if not self.ok:
            raise ServerError(f"{self.url} answered {self.reason}", advice)
        try:
            return msgspec.json.decode(self.body, type=shape)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ServerError(
                f"{self.url} did not answer as vLLM or SGLang would: {_without_keys(str(error))}", advice
            ) from None

    @property
    def reason(self) -> str:
        """The status and the server's own words, for people to read."""
        said: Any
        try:
            said = json.loads(self.body)
        except (ValueError, RecursionError):
            said = self.body.decode(errors="replace")
        for field in ("error", "error_message", "message", "detail"):
            said = (said.get(field) or said) if isinstance(said, dict) else said
        words = " ".join(_without_keys(str(said)).split())[:_LONGEST_QUOTE]
        return f"{self.status}: {words}" if words else str(self.status)


class Body(NamedTuple):
    """A request's body that is too large to hold twice. Each chunk may be overwritten once the next is asked for."""

    size: int
    chunks: Iterable[bytes | memoryview]
    content_type: str = "application/octet-stream"


class Connection:
    """A server's URL, and the most seconds to wait for any one answer."""

    def __init__(self, url: str, timeout: float) -> None:
        if type(timeout) not in (int, float) or not (math.isfinite(timeout) and 0 < timeout <= _LONGEST_TIMEOUT):
            raise UsageError(f"{option('timeout')} must be seconds, up to {_LONGEST_TIMEOUT}, not {timeout!r}")
        self.url, self.timeout = _root(url), timeout

    def get(self, route: str) -> Answer:
        """Ask, with the API key."""
        return self._request("GET", route, None, API_KEY)

    def post(self, route: str, body: object, admin: bool = False) -> Answer:
        """Send JSON. SGLang has a key of its own for the `admin` routes."""
        return self._request("POST", route, json.dumps(body), ADMIN_KEY if admin else API_KEY)

    def upload(self, route: str, body: Body, admin: bool = False) -> Answer:
        """Send a large body. The time that it takes to go does not count against the timeout."""
        return self._request("POST", route, body, ADMIN_KEY if admin else API_KEY)

    def _request(self, method: str, route: str, body: str | Body | None, variable: str) -> Answer:
        import httpx

        url, headers = self.url + route, {"Content-Type": "application/json"}
        content: Any = body
        if isinstance(body, Body):
            content, headers = body.chunks, {"Content-Type": body.content_type, "Content-Length": str(body.size)}
        if key := _key(variable):
            headers["Authorization"] = f"Bearer {key}"
        deadline, received = time.monotonic() + self.timeout, bytearray()
        try:
            with httpx.stream(
                method, url, content=content, headers=headers, timeout=self.timeout, trust_env=False, verify=_trust()
            ) as response:
                if isinstance(body, Body):
                    deadline = time.monotonic() + self.timeout
                for chunk in response.iter_bytes():  # httpx's own timeout starts anew with each
                    received += chunk
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
        except httpx.TimeoutException:
            advice = f"If the server is only busy, pass a larger {option('timeout')}."
            raise NoAnswer(f"{url} did not answer within {self.timeout:g} s", advice) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            advice = "Is the server up, and has it finished starting? Hold the URL against its --host and --port."
            raise NoAnswer(f"{url} did not answer: {_without_keys(str(error))}", advice) from None
        if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            problem = f"{url} refused {f'the key in {variable}' if key else 'a request with no key'}"
            flag = "--admin-api-key" if variable == ADMIN_KEY else "--api-key"
            raise ServerError(
                f"{problem} ({response.status_code})", f"Start the server with {flag}, and set {variable} to that key."
            )
        return Answer(url, response.status_code, bytes(received))


def connections_to(url: str | Sequence[str], timeout: float) -> list[Connection]:
    """One for each of one or several URLs. One that is given twice counts once."""
    urls = url if isinstance(url, Sequence) and not isinstance(url, str) else [url]
    if not urls:
        raise UsageError("the list of servers is empty", "Give at least one URL.")
    return list({one.url: one for one in (Connection(given, timeout) for given in urls)}.values())


@functools.cache
def _trust() -> ssl.SSLContext:
    """The system's certificates, which take a while to load."""
    import ssl

    return ssl.create_default_context()


def _root(url: object) -> str:
    """The URL without the `/v1` that OpenAI's clients are given. A bad one is not quoted, as it may hold a key."""
    advice = f"Give one such as http://localhost:8000. A key goes in {API_KEY}."
    if not isinstance(url, str) or not re.fullmatch(r"https?://[^\s@?#]+", url) or not url.isprintable():
        raise UsageError("a server's URL starts with http:// or https://, and has no user or query", advice)
    try:
        parts = urlsplit(url)
        is_whole = parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:
        raise UsageError(f"{url} has no valid host and port", advice)
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{variable} has a character that no HTTP header can carry", "Set it to the key alone.")
    return key


def _without_keys(text: str) -> str:
    """A server may repeat the request in its error."""
    for variable in (API_KEY, ADMIN_KEY):
        if key := os.environ.get(variable, "").strip():
            text = text.replace(key, f"${variable}")
    return text
