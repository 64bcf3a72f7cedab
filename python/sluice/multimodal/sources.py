"""Gets the bytes of an image from a data URL, a file or the web, as far as that is allowed."""

import base64
import http.client
import os
import time
import urllib.request
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

MAX_FILE_BYTES = 64 << 20
_FETCH_SECONDS = 30
_PIECE_BYTES = 1 << 16


@dataclass(frozen=True)
class MediaAccess:
    """The default allows only data URLs. Problems are raised as ValueError."""

    folder: Path | None = None
    domains: Collection[str] = ()
    is_trusted: bool = False  # the caller is the machine's own user, who may read anything

    def read(self, source: str | os.PathLike[str]) -> bytes:
        source = os.fspath(source)
        scheme = source[:8].partition(":")[0].lower()
        try:
            if scheme == "data":
                data = _decode_data_url(source)
            elif scheme in ("http", "https"):
                data = self._fetch(source)
            else:
                data = self._read_file(
                    unquote(urlsplit(source).path) if scheme == "file" else source
                )
        except (OSError, http.client.HTTPException) as error:
            raise ValueError(f"cannot read {source[:200]!r}: {error}") from None
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"the file is larger than {MAX_FILE_BYTES} bytes")
        return data

    def _read_file(self, name: str) -> bytes:
        path = Path(os.path.realpath(os.path.expanduser(name) if self.is_trusted else name))
        if not self.is_trusted:
            if self.folder is None or not path.is_relative_to(self.folder):
                raise ValueError(
                    "send the image as a data URL; the server reads local files only within "
                    "--allowed-local-media-path"
                )
            if not path.is_file():  # a pipe would hold the thread for ever
                raise ValueError(f"{name[:200]!r} is not a file")
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)

    def _check_url(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc:
            raise ValueError("only http and https URLs without a user name are fetched")
        if not self.is_trusted and parts.hostname not in self.domains:
            raise ValueError(
                f"send the image as a data URL; {parts.hostname!r} is not among the server's "
                "--allowed-media-domains"
            )

    def _fetch(self, url: str) -> bytes:
        check_url, deadline = self._check_url, time.monotonic() + _FETCH_SECONDS

        class CheckedRedirects(urllib.request.HTTPRedirectHandler):
            def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
                _request, body, *_, target = arguments
                body.close()  # or all of it would be read
                check_url(target)
                return super().redirect_request(*arguments)

        check_url(url)
        request = urllib.request.Request(url, headers={"user-agent": "sluice"})
        data = bytearray()
        opener = urllib.request.build_opener(CheckedRedirects)
        with opener.open(request, timeout=_FETCH_SECONDS) as response:
            while len(data) <= MAX_FILE_BYTES and (piece := response.read1(_PIECE_BYTES)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took more than {_FETCH_SECONDS} seconds")
                data += piece
        return bytes(data)


def _decode_data_url(url: str) -> bytes:
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ValueError("a data URL must be in base64, as in data:image/png;base64,...")
    try:
        return base64.urlsafe_b64decode(text + "==")  # either alphabet, padded or not
    except ValueError as error:
        raise ValueError(f"the data is not base64: {error}") from None
