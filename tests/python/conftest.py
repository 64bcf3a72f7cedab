import os
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import hypothesis
import pytest

from sluice import LLM
from sluice.locate import plan_model
from synthetic.configs import tiny_config
from synthetic.storage import Layout, write_json, write_model
from synthetic.text import write_text_files
from synthetic.vision import write_vision_model
from synthetic.weights import random_tensors

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=300)
hypothesis.settings.load_profile("seeded")

# A background job ignores SIGINT, and so would every program that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Count every skip as a failure.")


def is_selected(item):
    if item.get_closest_marker("ascend_check") and "SLUICE_ASCEND_CHECK" not in os.environ:
        return False
    return all(find_spec(marker.args[0]) for marker in item.iter_markers("optional_package"))


def pytest_collection_modifyitems(config, items):
    """A test that is not meant to run is deselected, so that a skip always shows a lack."""
    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


def fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--fail-on-skip"):
        _file, _line, reason = report.longrepr
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)


def instruction_sets():
    """The one that the engine would choose, and the plain ones. The C++ tests try the rest."""
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), tiny_config())
        best = plan_model(folder, {})["device"]["isa"]
    return sorted({best, "avx2" if best.startswith("avx") else best, "portable"})


@pytest.fixture(params=instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("SLUICE_CPU_ISA", request.param)
    return request.param


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """Writes a checkpoint into a new folder."""

    def make(config=None, layout=None, *, tensors=None, damage=None):
        folder = tmp_path_factory.mktemp("model")
        config = config or tiny_config()
        write_model(folder, config, tensors or random_tensors(config), layout or Layout(), damage)
        write_text_files(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def model(make_model):
    """A Qwen3.5 MoE checkpoint that no test may change."""
    return make_model(layout=Layout(nested=True, stacked=True, shards=2))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model) as llm:
        yield llm


@pytest.fixture(scope="session")
def test_data():
    """Files that are too large for the repository, or other people's."""
    if "SLUICE_TEST_DATA" not in os.environ:
        pytest.skip("needs SLUICE_TEST_DATA, a folder with oracle/ and published/")
    return Path(os.environ["SLUICE_TEST_DATA"])


@pytest.fixture(scope="session")
def cli():
    """Runs the command. Its output is decoded as it is, with no translation of newlines."""

    def run(*arguments, stdin="", env=None):
        result = subprocess.run(
            [sys.executable, "-m", "sluice", *map(str, arguments)],
            input=stdin.encode(),
            capture_output=True,
            env=os.environ | {"COLUMNS": "200"} | (env or {}),
            timeout=300,
        )
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert "Traceback" not in result.stderr
        return result

    return run
