#!/usr/bin/env bash
# Creates .venv/ and installs the build tools there, so that none of them needs root.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}

if command -v "$python" >/dev/null && ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "sluice needs Python 3.11 or later, not $("$python" --version). Try: make PYTHON=python3.11" >&2
  exit 1
fi
tools/require.sh compiler python-headers python-venv

[[ -x .venv/bin/pip ]] || "$python" -m venv .venv
mapfile -t build_requirements < <(.venv/bin/python -c '
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*tomllib.load(file)["build-system"]["requires"], sep="\n")')
.venv/bin/pip install --quiet cmake ninja "${build_requirements[@]}"
