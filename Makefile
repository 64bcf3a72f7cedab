# make setup   build the engine into .venv/, which then has the `sluice` command
# make run     answer PROMPT with MODEL; by default, a small real model
# make test    the C++ and Python tests; after `make setup-reference`, against transformers too
# make test-arm   the Arm kernels, cross-compiled and run under qemu
# make lint    formatters, linters and type checks
# make wheel   a manylinux wheel in dist/
# make gpu-check   check and time the CUDA back end, with no network or .venv; ARGS=--help for more
# make ascend-check   the slow tests of the Ascend back end too, on the stand-in for CANN
# make ascend-abi  compare the Ascend back end's declarations with Huawei's headers

PYTHON ?= python3
BUILD ?= build/release
CMAKE_ARGS ?=
PROMPT ?= Explain in two sentences why the sky is blue.

VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export MODEL PROMPT
export SLUICE_CANN_STAND_IN := $(abspath $(BUILD))/cann

CONFIGURE = cmake -S . -G Ninja -DPython_EXECUTABLE="$(VENV)/bin/python" $(CMAKE_ARGS)
CTEST = ctest --output-on-failure --no-tests=error --parallel $(shell nproc)
PYTEST = pytest --numprocesses 2
CXX_FILES = $(shell find include src tests examples benchmarks -regex '.*\.\(h\|cc\|cuh?\)')

.PHONY: setup setup-reference run test test-cpp test-python test-sanitized lint lint-cpp \
	lint-python test-arm format wheel gpu-check cann-stand-in ascend-check ascend-abi clean
.NOTPARALLEL:

setup: .venv/installed
	$(CONFIGURE) -B $(BUILD) -DCMAKE_BUILD_TYPE=Release -DSLUICE_BUILD_PYTHON=ON \
		--log-level=WARNING
	cmake --build $(BUILD) --target _core
	cmake --install $(BUILD) --component python --prefix python

setup-reference: .venv/installed-reference

run: setup
	@model="$${MODEL:-$$(python tools/pick_model.py)}" && printf '\n%s\n\n' "$$model: $$PROMPT" && \
		sluice run -- "$$model" "$$PROMPT"

# The tests are of the CPU and of an emulated GPU. A real one has gpu-check.
test-cpp test-python: export CUDA_VISIBLE_DEVICES =
test: test-cpp test-python

test-cpp: setup
	tools/require.sh googletest
	cmake -B $(BUILD) -DSLUICE_BUILD_TESTS=ON --log-level=WARNING
	cmake --build $(BUILD)
	$(CTEST) --test-dir $(BUILD)

test-python: cann-stand-in .venv/installed-test
	$(PYTEST)

test-sanitized: .venv/installed
	tools/require.sh googletest
	$(CONFIGURE) -B build/sanitized -DCMAKE_BUILD_TYPE=RelWithDebInfo -DSLUICE_BUILD_TESTS=ON \
		-DCMAKE_CXX_FLAGS_RELWITHDEBINFO="-O1 -g1" -DSLUICE_SANITIZE=address,undefined
	cmake --build build/sanitized
	UBSAN_OPTIONS=print_stacktrace=1 $(CTEST) --test-dir build/sanitized

test-arm: .venv/installed
	tools/require.sh aarch64-compiler qemu-aarch64 googletest
	$(CONFIGURE) -B build/arm --toolchain tests/arm/toolchain.cmake -DSLUICE_BUILD_TESTS=ON \
		-DSLUICE_CUDA=OFF --log-level=WARNING
	cmake --build build/arm --target sluice_kernel_tests
	$(CTEST) --test-dir build/arm

lint: lint-python lint-cpp

lint-python: .venv/installed-lint .venv/installed-reference
	ruff format --check
	ruff check
	mypy

# A folder compiles as one unit that includes its sources, and the static analyser follows included
# code only if the unit's path has "UnifiedSource" in it. It is given the units of src/, with one
# instruction set of the CPU kernels. The other checks are given every unit.
LINT_BUILD = build/UnifiedSource
ANALYSED = .*/$(LINT_BUILD)/src/(?!.*sluice_kernels_(?!portable)).*\.cxx$$
TIDY = run-clang-tidy -quiet -p $(LINT_BUILD)

lint-cpp: .venv/installed
	tools/require.sh clang-format clang-tidy googletest
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(CONFIGURE) -B $(LINT_BUILD) -DSLUICE_BUILD_PYTHON=ON -DSLUICE_BUILD_TESTS=ON \
		--log-level=WARNING
	$(TIDY) '^$(ANALYSED)'
	$(TIDY) -checks='-clang-analyzer-*' '^(?!$(ANALYSED)).*\.(cc|cxx)$$'

format: .venv/installed-lint
	tools/require.sh clang-format
	@clang-format -i $(CXX_FILES)
	ruff check --select I --fix
	ruff format

wheel: .venv/installed-wheel
	rm -rf build/wheel
	pip wheel --no-deps --no-build-isolation --wheel-dir build/wheel .
	auditwheel repair --wheel-dir dist build/wheel/*.whl

gpu-check:
	$(PYTHON) tools/gpu_check.py $(ARGS)

cann-stand-in: setup
	tools/require.sh googletest
	cmake -B $(BUILD) -DSLUICE_BUILD_TESTS=ON --log-level=WARNING
	cmake --build $(BUILD) --target sluice_cann

ascend-check: cann-stand-in .venv/installed-test
	SLUICE_ASCEND_CHECK=1 $(PYTEST) -k ascend

ascend-abi: .venv/installed
	tests/ascend/abi/check.sh

clean:
	rm -rf build dist python/sluice/*.so python/sluice/sluice_worker

# pip links python/sluice into the environment without compiling. `setup` adds the extension, from
# the same build tree as the C++ tests.
INSTALL = pip install --quiet --no-build-isolation --config-settings wheel.cmake=false --editable

.venv/installed: pyproject.toml
	PYTHON="$(PYTHON)" tools/make_venv.sh
	$(INSTALL) .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) '.[$*]'
	touch $@
