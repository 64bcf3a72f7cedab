"""A server to test: its clients, its log and its metrics."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

MODEL = "tiny"
PATIENCE_S = 60  # only a hang takes this long


def eventually(condition, explain=lambda: "it never happened"):
    """Waits for `condition()` to give a true value, and returns it."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.01)
    return value


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """The data of each server-sent event but the last word, [DONE]."""
        return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", self.text, re.M)]

    @property
    def ignored(self):
        return self.headers.get("x-sluice-ignored", "").split(",")


def read_answer(connection):
    with closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())


class Server:
    def __init__(self, port, api_key="none"):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.api_key = api_key

    @cached_property
    def openai(self):
        import openai

        return self._client(openai, openai.OpenAI, f"{self.url}/v1")

    @cached_property
    def anthropic(self):
        import anthropic

        return self._client(anthropic, anthropic.Anthropic, self.url)

    def _client(self, package, kind, url):
        """It checks every reply against the API's types."""
        return kind(
            base_url=url,
            api_key=self.api_key,
            max_retries=0,
            timeout=PATIENCE_S,
            http_client=package.DefaultHttpxClient(trust_env=False, verify=False),
            _strict_response_validation=True,
        )

    def send(self, path, body=None, headers=None):
        """Returns the connection without reading from it. `body` is JSON data, or bytes."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        usual = {"content-type": "application/json", "x-api-key": self.api_key}
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request("GET" if body is None else "POST", path, data, usual | (headers or {}))
        return connection

    def post(self, path, body, headers=None):
        return read_answer(self.send(path, body, headers))

    def get(self, path, headers=None):
        return self.post(path, None, headers)

    def metrics(self):
        """By name, without `sluice_`. Series with labels are summed."""
        values = {}
        for family in text_string_to_metric_families(self.get("/metrics").text):
            for sample in family.samples:
                name = sample.name.removeprefix("sluice_")
                values[name] = values.get(name, 0) + sample.value
        return values


class ServerProcess(Server):
    def __init__(self, process, log_file, api_key):
        self.process = process
        self._log_file = log_file

        def ready():
            assert process.poll() is None, self.log
            return re.search(r"Ready at https?://127.0.0.1:(\d+)", self.log)

        super().__init__(int(eventually(ready)[1]), api_key)

    @property
    def log(self):
        return self._log_file.read_text()

    def log_line(self, answer_id):
        """The fields of a request's line."""
        pattern = rf"POST (\S+) (\d+) (id={answer_id[-24:]}.*)"
        route, status, rest = eventually(lambda: re.search(pattern, self.log)).groups()
        return {"route": route, "status": status, **dict(re.findall(r"(\w+)=(\S+)", rest))}


@contextmanager
def serve(model, *flags, api_key="none", env=None, launcher=()):
    """Runs `sluice serve` on a free port, with the model under the name `MODEL`."""
    command = [*launcher, sys.executable, "-m", "sluice", "serve", model, "--port", 0]
    command += ["--served-model-name", MODEL, *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | (env or {}),
        )
        try:
            server = ServerProcess(process, Path(log.name), api_key)
            yield server
            assert "Traceback" not in server.log
            assert " ERROR " not in server.log
        finally:
            process.terminate() if launcher else process.kill()
            process.wait()
