"""What the scripts that drive `sluice serve` share."""

import http.client
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


@contextmanager
def running_server(arguments: Sequence[str]) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
    """The process of `sluice serve ARGUMENTS`, once it is ready, and its port."""
    command = [sys.executable, "-m", "sluice", "serve", *arguments, "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as server:
        try:
            while not (ready := re.search(r"Ready at \S+:(\d+)", Path(log.name).read_text())):
                if server.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield server, int(ready[1])
        finally:
            server.terminate()


def metrics(port: int) -> dict[str, float]:
    """By name, without `sluice_`. Series with labels are summed."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    values: dict[str, float] = defaultdict(float)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            values[sample.name.removeprefix("sluice_")] += sample.value
    return dict(values)
