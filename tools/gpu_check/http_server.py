"""`sluice serve` on the GPU, with a server on the CPU to score its replies."""

import json
import re
import shutil
import signal
import sys
import tempfile
import time
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean

from stages import KIT, Record, Row, Runner, StageError

CLIENTS = 6
MAX_TOKENS = 24
# On the mean absolute error. It is that of a BF16 model in tests/cuda/checks/scenario.h.
LOGPROB_LIMIT = 0.08

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def install_package(folder: Path) -> None:
    """Unpacks the wheels, since the machine may have no pip."""
    for wheel in KIT.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)
    shutil.copytree(KIT / "site", folder, dirs_exist_ok=True)


@contextmanager
def serve(runner: Runner, site: Path, device: str) -> Iterator[str]:
    """Gives the server's URL, and afterwards requires a clean exit."""
    command = [sys.executable, "-m", "sluice", "serve", str(KIT / "model"), "--port=0"]
    command += [f"--device={device}", "--cache-memory=64MiB", "--max-num-seqs=8"]
    command += ["--max-num-batched-tokens=256", "--threads=1"]
    earlier_lines = len(runner.lines())
    with runner.start(command, {"PYTHONPATH": str(site)}) as process:
        while not (url := re.search(r"http://[\d.:]+", " ".join(runner.lines()[earlier_lines:]))):
            if process.poll() is not None:
                raise StageError(f"the server on {device} did not start")
            time.sleep(min(0.1, runner.seconds_left()))
        yield url.group()
        process.send_signal(signal.SIGTERM)
        runner.finish(process)


def post(runner: Runner, url: str, **fields: object) -> str:
    request = urllib.request.Request(
        url, json.dumps(fields).encode(), {"Content-Type": "application/json"}
    )
    try:
        with LOOPBACK.open(request, timeout=runner.seconds_left()) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        raise StageError(f"HTTP {error.code}: {error.read().decode()[:200]}") from None


def logprob_errors(runner: Runner, gpu: str, cpu: str, client: int) -> list[float]:
    """Streams a sampled reply. The clients' prompts begin alike, and some cross a page."""
    prompt = [(7 * index) % 250 for index in range(5 + 20 * client)]
    events = post(
        runner,
        f"{gpu}/v1/completions",
        prompt=prompt,
        max_tokens=MAX_TOKENS,
        ignore_eos=True,
        temperature=1,
        presence_penalty=0.5,
        seed=client,
        logprobs=2,
        return_token_ids=True,
        stream=True,
    )
    chunks: list[Record] = [
        json.loads(data)["choices"][0] for data in re.findall(r"^data: ({.*)$", events, re.M)
    ]
    chunks = [chunk for chunk in chunks if chunk["token_ids"]]
    tokens = [token for chunk in chunks for token in chunk["token_ids"]]
    logprobs = [value for chunk in chunks for value in chunk["logprobs"]["token_logprobs"]]
    if len(tokens) != MAX_TOKENS:
        raise StageError(f"a reply has {len(tokens)} tokens, not {MAX_TOKENS}")
    scored = post(
        runner, f"{cpu}/v1/completions", prompt=prompt + tokens, max_tokens=0, echo=True, logprobs=0
    )
    expected = json.loads(scored)["choices"][0]["logprobs"]["token_logprobs"][len(prompt) :]
    return [abs(ours - theirs) for ours, theirs in zip(logprobs, expected, strict=True)]


def check_grammar(runner: Runner, gpu: str) -> None:
    choices = ["granite", "basalt"]
    reply = post(
        runner,
        f"{gpu}/v1/chat/completions",
        messages=[{"role": "user", "content": "Name a rock."}],
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "rock", "schema": {"enum": choices}},
        },
        chat_template_kwargs={"enable_thinking": False},
    )
    answer = json.loads(reply)["choices"][0]["message"]["content"]
    if json.loads(answer) not in choices:
        raise StageError(f"a guided chat answered {answer!r}")


def check_server(runner: Runner, title: str) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        install_package(site)
        with serve(runner, site, "cuda") as gpu, serve(runner, site, "cpu") as cpu:
            with ThreadPoolExecutor(CLIENTS) as pool:
                replies = pool.map(partial(logprob_errors, runner, gpu, cpu), range(CLIENTS))
            error = mean(error for errors in replies for error in errors)
            check_grammar(runner, gpu)
    verdict = "ok" if error <= LOGPROB_LIMIT else "FAILED"
    return [Row(title, f"log-probability error {error:.4f}", str(LOGPROB_LIMIT), verdict)]
