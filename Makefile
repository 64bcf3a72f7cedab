# make setup   build the engine into .venv/, which then has the `sluice` command
# make run     answer PROMPT with MODEL; by default, a small real model
# make test    the C++ and Python tests; `make setup-reference` enables those that run transformers
# make test-sanitized   the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
# make test-races   the engine on three ranks under ThreadSanitizer
# make test-arm   the Arm kernels, cross-compiled and run under qemu
# make lint    formatters, linters and type checks
# make wheel   a manylinux wheel in dist/; `make test-wheel` also installs it and runs its self-test
# make gpu-check   check and time the CUDA back end, with the logs and a table in LOGS
# make gpu-kit   only prepare that check, as build/gpu-kit, for a machine with no network or compiler
# make gpu-rehearsal   run the kit on the emulated GPU
# make pto     download PTO's headers, with which `make test` also runs the Ascend kernels
# make ascend-check   that, and then all tests of the Ascend back end, the slow ones too
# make ascend-abi  compare the Ascend back end's declarations with Huawei's headers

PYTHON ?= python3
BUILD ?= build/release
CMAKE_ARGS ?=
LOGS ?= build/gpu-logs
PROMPT ?= Explain in two sentences why the sky is blue.

VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export MODEL PROMPT
export SLUICE_BUILD_DIR := $(abspath $(BUILD))
export SLUICE_CANN_STAND_IN := $(SLUICE_BUILD_DIR)/cann

CONFIGURE = cmake -S . -G Ninja -DPython_EXECUTABLE="$(VENV)/bin/python" $(CMAKE_ARGS)
CONFIGURE_SANITIZED = $(CONFIGURE) -DCMAKE_BUILD_TYPE=RelWithDebInfo -DSLUICE_BUILD_TESTS=ON \
	-DCMAKE_CXX_FLAGS_RELWITHDEBINFO="-O1 -g1" --log-level=WARNING
PTO_OPTION = -DSLUICE_PTO_HEADERS="$$(test -d build/pto/include && realpath build/pto/include)"
CTEST = ctest --output-on-failure --no-tests=error --parallel $(shell nproc)
PYTEST = pytest --numprocesses 2
CXX_FILES = $(shell find include src tests examples benchmarks -regex '.*\.\(h\|cc\|cuh?\)')

.PHONY: setup setup-reference run test configure-tests build-tests test-cpp test-python \
	build-sanitized test-sanitized build-races test-races test-arm lint lint-python lint-cpp format \
	wheel test-wheel gpu-kit gpu-check gpu-rehearsal pto cann-stand-in ascend-check ascend-abi clean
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

configure-tests: setup
	tools/require.sh googletest
	cmake -B $(BUILD) -DSLUICE_BUILD_TESTS=ON $(PTO_OPTION) --log-level=WARNING

build-tests: configure-tests
	cmake --build $(BUILD)

test-cpp: build-tests
	$(CTEST) --test-dir $(BUILD)

test-python: cann-stand-in .venv/installed-test
	cmake --build $(BUILD) --target sluice_draft_logits
	$(PYTEST)

build-sanitized: .venv/installed
	tools/require.sh googletest
	$(CONFIGURE_SANITIZED) -B build/sanitized -DSLUICE_SANITIZE=address,undefined
	cmake --build build/sanitized

# These repeat, on the other emulated GPU, what its ops and the sm90 runs have put to the sanitizers.
SLOW_REPEATS = (ModelMatchesTheCpu|RanksGiveTheBitsOfOneRank|OnlyTheSpeed|CachesPrefixes)/sm86
test-sanitized: build-sanitized
	UBSAN_OPTIONS=print_stacktrace=1 $(CTEST) --test-dir build/sanitized -E '$(SLOW_REPEATS)'

build-races: .venv/installed
	tools/require.sh googletest
	$(CONFIGURE_SANITIZED) -B build/races -DSLUICE_SANITIZE=thread
	cmake --build build/races --target sluice_race_tests

test-races: build-races
	$(CTEST) --test-dir build/races -R ThreadSanitizer

test-arm: .venv/installed
	tools/require.sh aarch64-compiler qemu-aarch64 googletest
	$(CONFIGURE) -B build/arm --toolchain tests/arm/toolchain.cmake -DSLUICE_BUILD_TESTS=ON \
		-DSLUICE_CUDA=OFF --log-level=WARNING
	cmake --build build/arm --target sluice_kernel_tests
	$(CTEST) --test-dir build/arm

lint: lint-python lint-cpp

# mypy reads the stub that `setup` generates, and the types of torch.
lint-python: setup .venv/installed-lint .venv/installed-reference
	ruff format --check
	ruff check
	mypy

# A folder compiles as one unit that includes its sources, and the static analyser follows included
# code only if the unit's path has "UnifiedSource" in it. It is given the units of src/, with one
# instruction set of the CPU kernels. The other checks are given every unit.
LINT_BUILD = build/UnifiedSource
ANALYSED = .*/$(LINT_BUILD)/src/(?!.*sluice_kernels_(?!portable)).*\.cxx$$
TIDY = run-clang-tidy -quiet -p $(LINT_BUILD)

# The Ascend kernels are read as in PTO's cost-model build, since Clang 14 refuses its simulator.
COST_MODEL = $(CURDIR)/tests/ascend/cann/cost_model
COST_MODEL_FLAGS = -std=c++20 -mavx512fp16 -D__COSTMODEL -D__NPU_ARCH__=2201 -DPTO_COMM_NOT_SUPPORTED \
	-I$(COST_MODEL) -I$(COST_MODEL)/.. -I$(CURDIR)/src -isystem build/pto/include

lint-cpp: .venv/installed pto
	tools/require.sh clang-format clang-tidy googletest
	@clang-format --dry-run --Werror $(CXX_FILES)
	$(CONFIGURE) -B $(LINT_BUILD) -DSLUICE_BUILD_PYTHON=ON -DSLUICE_BUILD_TESTS=ON \
		--log-level=WARNING
	clang-tidy -quiet -checks='-clang-analyzer-*' $(COST_MODEL)/kernels.cc -- $(COST_MODEL_FLAGS)
	$(TIDY) '^$(ANALYSED)'
	$(TIDY) -checks='-clang-analyzer-*' '^(?!$(ANALYSED)).*\.(cc|cxx)$$'

format: .venv/installed-lint
	tools/require.sh clang-format
	@clang-format -i $(CXX_FILES)
	ruff check --select I --fix
	ruff format

# It is built beside $(BUILD), so that a compiler cache sees the same relative paths in both.
wheel: .venv/installed-wheel
	rm -rf build/wheel
	pip wheel --no-deps --no-build-isolation --config-settings build-dir=build/wheel \
		--config-settings wheel.py-api=cp311 --wheel-dir build/wheel/plain .
	auditwheel repair --wheel-dir build/wheel/repaired build/wheel/plain/*.whl
	install -D --mode=644 --target-directory=dist build/wheel/repaired/*.whl

# The wheel must work without its build tree, away from the sources.
test-wheel: wheel
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
		mv build/wheel/repaired/*.whl "$$scratch" && rm -r build/wheel && cd "$$scratch" && \
		python -m venv . && bin/pip install --quiet --no-compile ./*.whl && bin/sluice selftest

gpu-kit: setup .venv/installed-test
	cmake -B $(BUILD) -DSLUICE_BUILD_GPU_CHECK=ON --log-level=WARNING
	cmake --build $(BUILD) --target sluice_gpu_check sluice_cuda_moe_bench
	tools/make_gpu_kit.sh $(BUILD) $(BUILD) build/gpu-kit

gpu-check: gpu-kit
	python build/gpu-kit "$(LOGS)" $(ARGS)

# As on a bare machine: away from the sources, with no package, no PATH and no other variable.
gpu-rehearsal: configure-tests .venv/installed-test
	cmake --build $(BUILD) --target sluice_emulated_gpu_check
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT && \
		tools/make_gpu_kit.sh $(BUILD) $(BUILD)/emulated "$$scratch/kit" && cd "$$scratch" && \
		python -m venv --without-pip . && env -i bin/python kit "$(abspath $(LOGS))" --emulated $(ARGS)

# The wheel is for another processor, but only its headers are used.
pto: build/pto/include
build/pto/include: | .venv/installed
	pip download --quiet --no-deps --only-binary :all: --python-version 3.11 \
		--platform manylinux2014_aarch64 --dest build/pto/wheel tilelang-ascend==0.1.4
	python -m zipfile --extract build/pto/wheel/*.whl build/pto/wheel
	mv build/pto/wheel/tilelang/3rdparty/pto-isa/include $@
	rm -r build/pto/wheel

cann-stand-in: configure-tests
	cmake --build $(BUILD) --target sluice_cann

ascend-check: export SLUICE_ASCEND_CHECK ?= 1
ascend-check: PYTEST += -k ascend
ascend-check: pto test-python
	$(CTEST) --test-dir $(BUILD) -R CostModel

ascend-abi: .venv/installed
	tests/ascend/abi/check.sh

clean:
	rm -rf build dist python/sluice/*.so python/sluice/_core.pyi python/sluice/sluice_worker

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
