# Every target sets up what it needs, inside .venv and build/.

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
BUILD := build/python
# The one compute capability to compile for: this machine's, or else an H100's. Empty means all.
GPU ?= $(or $(shell nvidia-smi -i 0 --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
  | grep -Ex '[0-9.]+' | tr -d .),90)
# Only these targets need GoogleTest.
TESTS := $(if $(filter test test-cpp test-more tidy every-gpu,$(MAKECMDGOALS)),ON,OFF)
export PATH := $(BIN):$(PATH)
export VIRTUAL_ENV := $(CURDIR)/.venv
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

sources = $(shell find bindings examples include src tests tools -name '$(1)')
CXX_FILES := $(foreach kind,cpp hpp cu cuh,$(call sources,*.$(kind)))

.PHONY: demo setup test test-cpp test-python lint format clean
.PHONY: test-more types tidy sanitize test-slow test-serving test-vllm test-sglang every-gpu sanitize-gpu
.PHONY: test-oldest
.NOTPARALLEL:

demo: setup
	$(BIN)/octavo demo

setup: .venv/ready
	$(BIN)/uv pip install --quiet --no-build-isolation --reinstall-package octavo \
	  --editable '.[plot]' -C build-dir=$(BUILD) -C cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -C cmake.define.OCTAVO_GPU=$(GPU) -C cmake.define.OCTAVO_TESTS=$(TESTS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --group dev
	touch $@

# What to run before every commit.
test: lint test-cpp test-python

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

test-cpp: setup
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)

test-python: setup
	$(BIN)/pytest -q -m 'not large and not hub' --numprocesses $(JOBS) --maxprocesses 4

# The slower checks, which CI runs as well.
test-more: types sanitize tidy test-slow test-oldest test-serving every-gpu

types: .venv/ready
	$(BIN)/mypy

sanitize: .venv/ready
	$(BIN)/cmake --preset sanitize --log-level=WARNING
	$(BIN)/cmake --build --preset sanitize
	$(BIN)/ctest --test-dir build/sanitize --output-on-failure --parallel $(JOBS)

tidy: setup
	$(BIN)/cmake --preset sanitize --log-level=WARNING
	$(BIN)/python tools/tidy.py $(BUILD) build/sanitize

test-slow: setup
	$(BIN)/pytest -q -m 'large or hub'

# The newer huggingface_hub in .venv declares a pytest plug-in that the older one lacks.
test-oldest: setup
	$(BIN)/uv pip install --quiet --no-deps --target build/oldest --group oldest-transformers
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/pytest -q -p no:huggingface_hub -m 'not hub' \
	  --numprocesses $(JOBS) --maxprocesses 4 \
	  $(patsubst %,tests/python/test_%.py,*checkpoints convert writing read_by_transformers)

test-serving: test-vllm test-sglang

# Each engine has a folder of its own, as other packages change their behaviour when they find it.
test-vllm test-sglang: test-%: setup
	$(BIN)/uv pip install --quiet --no-deps --target build/$* --group $*
	PYTHONPATH=$(CURDIR)/build/$*:$(CURDIR)/tests/python $(BIN)/pytest -q tests/serving/test_$**.py

# A kernel may spill registers on one GPU alone, and the library's size counts all of them.
every-gpu: setup
	$(BIN)/cmake -B $(BUILD) -DOCTAVO_GPU= --log-level=WARNING
	$(BIN)/cmake --build $(BUILD)
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --tests-regex '^Library'

format: .venv/ready
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES)

# Without the caching allocator each tensor is its own allocation, so overruns show. No graph can
# then be captured.
sanitize-gpu: setup
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --kernel-name kns=octavo \
	    $(BIN)/python -m pytest -q tests/python/test_kernels.py --few-plans -k 'not replay' \
	    tests/python/test_indexer*.py tests/python/test_deep_gemm.py || exit; \
	done

clean:
	rm -rf .venv build dist
