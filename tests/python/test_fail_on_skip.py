"""The suite's own `--fail-on-skip` and markers, which CI relies on."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
TESTS = """
import pytest

def test_passes(): pass
def test_skips(): pytest.skip("lacks a thing")
@pytest.mark.skipif(True, reason="lacks another")
def test_is_marked_to_skip(): pass
@pytest.mark.ascend_check
def test_slow(): pass
@pytest.mark.optional_package("no_such_package")
def test_optional(): pass
"""


@pytest.mark.parametrize(
    ("flags", "variables", "status", "summary"),
    [
        ([], {"SLUICE_ASCEND_CHECK": "1"}, 0, "2 passed, 3 skipped, 1 deselected"),
        (["--fail-on-skip"], {}, 1, "1 failed, 1 passed, 2 deselected, 2 errors"),
    ],
)
def test_outcomes(tmp_path, flags, variables, status, summary):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text(
        "import pytest; pytest.importorskip('no_such_package')"
    )
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "SLUICE_"))}
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "--continue-on-collection-errors"]
    result = subprocess.run(
        [*command, "-c", HERE.parents[1] / "pyproject.toml", *flags, tmp_path],
        env=inherited | variables | {"PYTHONPATH": str(HERE)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, summary in result.stdout) == (status, True), result.stdout
