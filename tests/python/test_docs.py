"""The manual's commands run, and its links lead somewhere.

A page's `sh` and `python` blocks run in order in a fresh folder, where the published model names
are links to a tiny model. A block that cannot run here must follow a line that says why:

    <!-- not run: needs two hosts -->
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

import stand_in
from server.harness import PATIENCE_S, ServerProcess
from synthetic.configs import tiny_config
from synthetic.gguf_models import write_gguf
from synthetic.storage import write_json

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = sorted({*MANUAL, *ROOT.glob("*.md")})

MODEL_NAMES = ["Qwen/Qwen3.5-35B-A3B", "ibm-granite/granite-3.1-1b-a400m-instruct", "checkpoint"]
GGUF_FILE = "unsloth/Qwen3.5-35B-A3B-GGUF/Qwen3.5-35B-A3B-Q4_K_M.gguf"
STAND_IN = "build/release/cann"
RUNNABLE = {"sh", "python"}
PARSERS = {"json": json.loads, "toml": tomllib.loads}
ILLUSTRATIONS = {"text", "mermaid"}

FENCE = re.compile(r"^(?:<!-- not run: ([^\n]+) -->\n)? *```(\w*)\n(.*?)^ *```$", re.M | re.S)
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "127.0.0.1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl": "self,vader",
}
# Any failure ends a block, an HTTP error included. Variables are exported for the next block.
PRELUDE = 'set -aeuo pipefail\ncurl() { command curl --silent --fail-with-body "$@"; }\n'
CERTIFICATE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
    "-keyout key.pem -out cert.pem"
)


@dataclass
class Block:
    not_run: str
    language: str
    code: str


def blocks(page):
    return [Block(*match) for match in FENCE.findall(page.read_text())]


def runnable_blocks(page):
    return [block for block in blocks(page) if block.language in RUNNABLE and not block.not_run]


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The target and the anchor of each relative link."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def name(page):
    return str(page.relative_to(ROOT))


class Reader(ExitStack):
    """Follows a page. A server keeps running, as it would in another terminal."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = os.environ | ENVIRONMENT | {"PATH": path}
        self.server = None

    def follow(self, block):
        if block.language == "python":
            self._run([sys.executable, "-c", block.code])
        elif "sluice serve" in block.code:
            self._serve(block.code)
        else:
            self.shell(block.code)

    def shell(self, code):
        if ":8000" in code:
            code = code.replace(":8000", f":{self.server.port}")
        self._run(["bash", "-c", f"{PRELUDE}{code}\nenv -0 > .environment"])
        variables = (self.folder / ".environment").read_text().split("\0")[:-1]
        self.environment = dict(variable.split("=", 1) for variable in variables)

    def _serve(self, code):
        command = code.strip().replace("0.0.0.0", "127.0.0.1") + " --port 0"
        log = self.folder / "server.log"
        self.server = ServerProcess(self._start(["bash", "-c", command], log), log, api_key="none")

    def _run(self, command):
        log = self.folder / "block.log"
        status = self._start(command, log).wait(PATIENCE_S)
        assert status == 0, f"{command[-1]}\n{log.read_text(errors='replace')}"

    def _start(self, command, log):
        with log.open("w") as output:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.callback(self._stop, process)
        return process

    @staticmethod
    def _stop(process):
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="module")
def manual_model(make_model):
    """With Qwen3.5's context, sizes that every format and device takes, and short answers."""
    config = tiny_config(
        max_position_embeddings=262144,
        hidden_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        num_experts=8,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
    )
    folder = make_model(config)
    write_json(folder / "generation_config.json", {"max_new_tokens": 16})
    return folder


@pytest.fixture(scope="module")
def manual_gguf(tmp_path_factory):
    file = tmp_path_factory.mktemp("gguf") / "tiny.gguf"
    return write_gguf(file, changes={"qwen35moe.context_length": 262144})


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


@pytest.mark.parametrize("page", list(filter(runnable_blocks, MANUAL)), ids=name)
def test_commands_run(page, manual_model, manual_gguf, tmp_path):
    code = "".join(block.code for block in runnable_blocks(page))
    for program, sign in {"curl": "curl ", "mpirun": "mpirun ", "openssl": "cert.pem"}.items():
        if sign in code and not shutil.which(program):
            pytest.skip(f"needs {program}")
    if STAND_IN in code and not stand_in.LIBRARIES.is_dir():
        pytest.skip("needs the stand-in for CANN: run `make test-python`")

    for model_name in MODEL_NAMES:
        link(tmp_path / model_name, manual_model)
    link(tmp_path / GGUF_FILE, manual_gguf)
    link(tmp_path / STAND_IN, stand_in.ROOT)
    (tmp_path / "README.md").write_text((ROOT / "README.md").read_text()[:1000])
    with Reader(tmp_path) as reader:
        if "cert.pem" in code:
            reader.shell(CERTIFICATE)
        for block in runnable_blocks(page):
            reader.follow(block)


@pytest.mark.parametrize("page", MANUAL, ids=name)
def test_every_block_is_run_parsed_or_excluded(page):
    assert "```" not in prose(page)
    for block in blocks(page):
        if block.language in PARSERS:
            PARSERS[block.language](block.code)
        elif block.not_run and block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
        else:
            assert block.not_run or block.language in RUNNABLE | ILLUSTRATIONS, block.code


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_page_is_linked():
    linked = {target for page in PAGES for target, _ in links(page) if target != page}
    assert [name(page) for page in MANUAL[1:] if page.resolve() not in linked] == []
