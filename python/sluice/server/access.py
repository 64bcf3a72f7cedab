"""Who may use the server: keys, and the checks that keep web pages out."""

import hmac
import ipaddress
import os
import socket
from collections.abc import Sequence
from fnmatch import fnmatchcase

from starlette.datastructures import Headers

from sluice.server.errors import ApiError
from sluice.server.settings import Settings

# No one can register these, so no web page is served under them.
_LOCAL_NAMES = (
    "localhost",
    "*.localhost",
    "localhost.localdomain",
    "host.docker.internal",
    "host.containers.internal",
)


def matched_key(headers: Headers, keys: Sequence[str]) -> str | None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
    # Headers arrive decoded as Latin-1.
    sent = [text.encode("latin-1").strip() for text in given]
    for key in keys:
        if any(hmac.compare_digest(one, os.fsencode(key)) for one in sent):
            return key
    return None


class SitePolicy:
    """A page on another site gives itself away by its Origin. One that has pointed its own name at
    this machine (DNS rebinding) may send no Origin, but has that name as its Host.
    """

    def __init__(self, settings: Settings, *, on_loopback: bool) -> None:
        self._settings = settings
        self._checks_host = on_loopback or bool(settings.allowed_hosts)
        names = [*_LOCAL_NAMES, socket.gethostname(), *settings.allowed_hosts]
        self._names = list(map(_host_name, names))

    def check(self, headers: Headers) -> None:
        host = headers.get("host", "localhost")  # HTTP/1.0 has none, and no browser speaks it
        is_known = self._knows(_host_name(host))
        if self._checks_host and not is_known and not matched_key(headers, self._settings.api_keys):
            raise ApiError(
                f"this server does not answer to the name {host[:200]!r}; see --allowed-hosts",
                status=403,
                code="host_not_allowed",
            )
        allowed = self._settings.allowed_origins
        for origin in headers.getlist("origin"):
            is_own = is_known and origin in (f"http://{host}", f"https://{host}")
            if not (is_own or origin in allowed or "*" in allowed):
                raise ApiError(
                    f"pages from {origin[:200]!r} may not use this server; see --allowed-origins",
                    status=403,
                    code="origin_not_allowed",
                )

    def _knows(self, name: str) -> bool:
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return any(fnmatchcase(name, pattern) for pattern in self._names)
        return True


def _host_name(host: str) -> str:
    """Without the port, the brackets of IPv6, or the dot of the root."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")
