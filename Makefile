# Every target sets up what it needs, in .venv. Pass options as in: make demo ARGS="--layer both"

PYTHON ?= python3
# A wheel is for other machines too, so it has CUDA unless JAXOPS_CUDA=0.
WHEEL_CUDA := $(or $(JAXOPS_CUDA),1)
# With an NVIDIA driver, build the CUDA module and install JAX's CUDA plugin.
JAXOPS_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1 || echo 0)
export JAXOPS_CUDA

BIN := .venv/bin
PACKAGING := build/packaging/bin
EXTRAS := test,lint$(if $(filter 1,$(JAXOPS_CUDA)),$(shell echo ,cuda13))
INSTALLED := .venv/installed-cuda$(JAXOPS_CUDA)
NATIVE := $(shell find xla_ffi -type f)
SOURCES := pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(NATIVE)

# These builds have probes, which put each of a handler's buffers in an allocation of its own.
PROBED := build/probes/built-cuda$(JAXOPS_CUDA)
SANITIZED := build/address/built-cuda0 build/thread/built-cuda0
SANITIZE_address := address,undefined,float-cast-overflow
SANITIZE_thread := thread
GPU_TOOLS := memcheck initcheck racecheck synccheck
TOOLS ?= address thread $(if $(filter 1,$(JAXOPS_CUDA)),$(GPU_TOOLS))

.PHONY: demo test test-torch fuzz sanitize benchmark lint format docs wheel

demo: $(INSTALLED)
	$(BIN)/python -m examples.denoise $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m "not large" $(ARGS)
ifeq ($(JAXOPS_CUDA),1)
	@# These need most of the GPU's memory, so they run alone. Status 5 says that none was chosen.
	$(BIN)/python -m pytest -m large $(ARGS) || test $$? = 5
endif

# PyTorch brings its own CUDA libraries, so it gets an environment of its own.
test-torch:
	test -x build/torch/bin/pip || $(PYTHON) -m venv build/torch
	JAXOPS_CUDA=0 build/torch/bin/pip install ".[test,torch]"
	build/torch/bin/python -m pytest -m torch tests/convert $(ARGS)

fuzz: $(INSTALLED) $(PROBED)
	PYTHONPATH=build/probes $(BIN)/python -m tests.fuzz $(ARGS)

sanitize: $(INSTALLED) $(filter $(TOOLS:%=build/%/built-cuda0),$(SANITIZED)) \
		$(if $(filter $(GPU_TOOLS),$(TOOLS)),$(PROBED))
	$(BIN)/python -m tests.sanitize $(TOOLS) $(ARGS)

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

docs: $(INSTALLED)
	$(BIN)/pip install --quiet "mkdocs==1.6.*" "mkdocstrings-python==2.*"
	$(BIN)/mkdocs build

# The wheel is built from the sdist.
wheel:
	test -x $(PACKAGING)/pip || $(PYTHON) -m venv $(dir $(PACKAGING))
	$(PACKAGING)/pip install --quiet auditwheel build patchelf twine
	rm -rf build/dist
	JAXOPS_CUDA=$(WHEEL_CUDA) $(PACKAGING)/python -m build --outdir build/dist/raw
	PATH="$(abspath $(PACKAGING)):$$PATH" auditwheel repair -w build/dist build/dist/raw/*.whl
	$(PACKAGING)/twine check --strict build/dist/*.whl build/dist/raw/*.tar.gz
	mkdir -p dist
	mv build/dist/*.whl build/dist/raw/*.tar.gz dist

# The Python code runs from the checkout, so only the native code needs reinstalling.
$(INSTALLED): $(SOURCES)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install ".[$(EXTRAS)]"
	rm -f .venv/installed-*
	touch $@

$(PROBED) $(SANITIZED): $(SOURCES) | $(INSTALLED)
	rm -rf $(@D)
	JAXOPS_CUDA=$(subst built-cuda,,$(@F)) \
		CMAKE_ARGS="-DJAXOPS_PROBES=ON -DJAXOPS_SANITIZE=$(SANITIZE_$(notdir $(@D)))" \
		$(BIN)/pip install --no-deps --target $(@D) .
	touch $@
