#!/usr/bin/env bash
# Gathers all that tools/gpu_check needs on another machine. The Makefile runs it, inside .venv.
# usage: make_gpu_kit.sh BUILD PROGRAMS KIT, where PROGRAMS holds the back end and its checks
set -euo pipefail
build=$1 programs=$2 kit=$3

rm -rf "$kit"
install -D --mode=644 --target-directory="$kit" tools/gpu_check/*.py
install -D --mode=644 --target-directory="$kit/baseline" benchmarks/cuda/*.py

# The wheels hold the Python sources and what they import. The compiled files come from BUILD.
pip wheel --quiet --no-build-isolation --config-settings wheel.cmake=false --wheel-dir "$kit/wheels" .
cmake --install "$build" --component python --strip --prefix "$kit/site" >/dev/null
shopt -s nullglob
install --strip --target-directory="$kit/site/sluice" \
  "$programs"/{libsluice_cuda.so,sluice_gpu_check,sluice_cuda_*bench}

install -D --mode=644 --target-directory="$kit/model" tests/data/qwen3_5_moe/*.{json,safetensors}
PYTHONPATH=tests/python python -c 'import pathlib, sys, synthetic.text
synthetic.text.write_text_files(pathlib.Path(sys.argv[1]))' "$kit/model"
