"""A client of any OpenAI-compatible server, for `sluice chat` and `sluice bench serve`."""

import http.client
import json
import os
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sluice.errors import Error, RequestError

Json = dict[str, Any]

DEFAULT_URL = "http://127.0.0.1:8000"
_SILENCE_SECONDS = 3600  # a long prompt on a CPU takes its time


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        """The URL may lack its scheme, and may end in /v1."""
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._api_key = api_key or os.environ.get("SLUICE_API_KEY")

    def first_model(self) -> str:
        with self._open("/v1/models", None) as response:
            return str(json.load(response)["data"][0]["id"])

    def stream(self, path: str, body: Json) -> Generator[Json, None, None]:
        """The chunks of a reply. Closing the generator cancels the request."""
        usage = {"include_usage": True, "continuous_usage_stats": True}
        with self._open(path, body | {"stream": True, "stream_options": usage}) as response:
            for line in response:
                name, _, data = line.partition(b":")
                if name == b"data" and data.strip() == b"[DONE]":
                    return
                if name == b"data":
                    chunk = json.loads(data)
                    if chunk.get("error"):
                        raise RequestError(_message(data))
                    yield chunk
        raise Error(f"{self._url} broke the reply off")

    @contextmanager
    def _open(self, path: str, body: Json | None) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(
                self._url + path, data, {"content-type": "application/json"}
            )
            if self._api_key:
                request.add_unredirected_header("authorization", f"Bearer {self._api_key.strip()}")
            with urllib.request.urlopen(request, timeout=_SILENCE_SECONDS) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise RequestError(f"status {error.code}: {_message(error.read(1 << 16))}") from None
        except (OSError, http.client.HTTPException) as error:
            raise Error(f"cannot reach {self._url}: {getattr(error, 'reason', error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Error(
                f"{self._url}{path} does not answer as OpenAI's API does: {error}"
            ) from None


def _message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(body)["error"]["message"])
    return body[:500].decode(errors="replace")
