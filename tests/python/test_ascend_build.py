"""The build rule for the Ascend kernels, with a script in the place of CANN's compiler."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMPILER_FOR_A2_ONLY = """#!/bin/sh
case "$*" in *dav-c310*) exit 1;; esac
while [ "$1" != -o ]; do shift; done
touch "$2"
"""


def test_the_chips_that_the_toolkit_knows_are_built_and_installed(tmp_path):
    for folder in ("bin", "include/pto"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "include/pto/pto-inst.hpp").touch()
    (tmp_path / "bin/bisheng").write_text(COMPILER_FOR_A2_ONLY)
    (tmp_path / "bin/bisheng").chmod(0o755)
    (tmp_path / "src").symlink_to(ROOT / "src")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(kernels NONE)\n"
        f'include("{ROOT}/cmake/AscendKernels.cmake")\n'
    )

    def cmake(*arguments):
        env = os.environ | {"ASCEND_HOME_PATH": str(tmp_path)}
        return subprocess.check_output(["cmake", *arguments], cwd=tmp_path, env=env, text=True)

    cmake("-B", "build", "-G", "Ninja", "-DSKBUILD=ON")
    assert "warning: the kernels for Ascend a5" in cmake("--build", "build")
    cmake("--install", "build", "--component", "python", "--prefix", tmp_path)
    assert os.listdir(tmp_path / "sluice") == ["libsluice_ascend_a2.so"]
