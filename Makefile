# Every target sets up what it needs, inside .venv and build/.

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
BUILD := build/python
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/.venv
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

sources = $(shell find bindings examples include src tests tools -name '$(1)')
CXX_FILES := $(foreach kind,cpp hpp cu cuh,$(call sources,*.$(kind)))

.PHONY: demo test setup test-cpp test-python lint format sanitize-gpu clean
.NOTPARALLEL:

demo: setup
	$(BIN)/octavo demo

test: lint test-cpp test-python

setup: .venv/ready
	$(BIN)/uv pip install --quiet --no-build-isolation --reinstall-package octavo \
	  --editable '.[plot]' -C build-dir=$(BUILD) -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -C cmake.define.OCTAVO_TESTS=OFF

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --group dev
	touch $@

.PHONY: build-tests
build-tests: setup
	sh tools/need-googletest.sh
	$(BIN)/cmake -B $(BUILD) -DOCTAVO_TESTS=ON --log-level=WARNING
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/cmake --preset sanitize --log-level=WARNING
	$(BIN)/cmake --build --preset sanitize

test-cpp: build-tests
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
	$(BIN)/ctest --test-dir build/sanitize --output-on-failure --parallel $(JOBS)

test-python: setup
	$(BIN)/pytest -q

lint: build-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/python tools/tidy.py $(BUILD) build/sanitize

format: .venv/ready
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

# Without the caching allocator each tensor is its own allocation, so overruns show.
sanitize-gpu: setup
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --kernel-name kns=octavo $(BIN)/python -m pytest -q tests/python/test_kernels.py || exit; \
	done

clean:
	rm -rf .venv build dist
