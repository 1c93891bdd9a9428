# Every target sets up what it needs, in .venv and build/. Pass options as in:
#   make demo ARGS="--layer both"

PYTHON ?= python3
# A wheel is for other machines too, so it has CUDA unless JAXOPS_CUDA=0.
WHEEL_CUDA := $(or $(JAXOPS_CUDA),1)
# With an NVIDIA driver, build the CUDA module and install JAX's CUDA plugin.
ifndef JAXOPS_CUDA
JAXOPS_CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1 || echo 0)
endif
export JAXOPS_CUDA

# Compiled objects and XLA's programs outlive a checkout. tests/program_cache.py bounds the second.
export JAXOPS_CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/jaxops
export CCACHE_DIR ?= $(JAXOPS_CACHE)/ccache
export CCACHE_MAXSIZE ?= 2G
export MYPY_CACHE_DIR ?= $(JAXOPS_CACHE)/mypy
# The tests start dozens of interpreters, and without cached bytecode each compiles all of JAX.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
COMPILERS := build/compilers/bin
PACKAGING := build/packaging/bin
EXTRAS := test,lint$(if $(filter 1,$(JAXOPS_CUDA)),$(shell echo ,cuda13))
NATIVE := $(shell find xla_ffi -type f ! -name CMakeLists.txt)
SOURCES := pyproject.toml CMakeLists.txt xla_ffi/CMakeLists.txt $(wildcard cmake/*) $(NATIVE)
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

# Each variant of the native modules is built in build/cmake/NAME, and unpacked in build/NAME.
# Those with probes put each of a handler's buffers in an allocation of its own.
built = build/$(1)/built-cuda$(2)
INSTALLED := .venv/installed-cuda$(JAXOPS_CUDA)
PROBED := $(call built,probes,$(JAXOPS_CUDA))
CMAKE_probes := -DJAXOPS_PROBES=ON
CMAKE_address := $(CMAKE_probes) -DJAXOPS_SANITIZE=address,undefined,float-cast-overflow
CMAKE_thread := $(CMAKE_probes) -DJAXOPS_SANITIZE=thread
CMAKE_ampere := -DJAXOPS_IMITATE=80
CMAKE_turing := -DJAXOPS_IMITATE=75
CMAKE_cuda-check := "-DJAXOPS_TENSOR_CORE_ARCHITECTURES=80;90a"
GPU_TOOLS := memcheck initcheck racecheck synccheck synccheck_clusters
TOOLS ?= address thread $(if $(filter 1,$(JAXOPS_CUDA)),$(GPU_TOOLS))

.PHONY: demo install test test-other-gpus test-torch check-cuda fuzz sanitize benchmark lint \
	format docs wheel
.PRECIOUS: build/compilers/installed-cuda% build/%/built-cuda0 build/%/built-cuda1 \
	.venv/requirements-cuda%

demo: $(INSTALLED)
	$(BIN)/python -m examples.denoise $(ARGS)

install: $(INSTALLED)

test: $(INSTALLED)
	$(PYTEST) -m "not large" $(ARGS)
ifeq ($(JAXOPS_CUDA),1)
	@# These need most of the GPU's memory, so they run alone. Status 5 says that none was chosen.
	$(BIN)/python -m pytest -m large $(ARGS) || test $$? = 5
endif

# On Hopper, runs the suite with the kernels of Ampere, Ada and Blackwell, and then with Turing's.
test-other-gpus: $(INSTALLED) $(call built,ampere,1) $(call built,turing,1)
	PYTHONPATH=build/ampere $(PYTEST) -m "not large" $(ARGS)
	PYTHONPATH=build/turing $(PYTEST) -m "not large" $(ARGS)

# PyTorch brings its own CUDA libraries, so it gets an environment of its own.
test-torch:
	test -x build/torch/bin/pip || $(PYTHON) -m venv build/torch
	JAXOPS_CUDA=0 build/torch/bin/pip install ".[test,torch]"
	build/torch/bin/python -m pytest -m torch tests/convert $(ARGS)

# Needs no GPU. Every file compiles, unoptimised, for Turing, whose limits are the tightest, and the
# tensor-core files for their other two code paths.
check-cuda: export CUDAARCHS = 75-real
check-cuda: export CUDAFLAGS = --Ofast-compile=max
check-cuda: $(INSTALLED) $(call built,cuda-check,1)
	PYTHONPATH=build/cuda-check $(BIN)/python -c \
		"import jaxops; assert jaxops.backends() == ('cpu', 'cuda')"

fuzz: $(INSTALLED) $(PROBED)
	PYTHONPATH=build/probes $(BIN)/python -m tests.fuzz $(ARGS)

sanitize: $(INSTALLED) $(foreach tool,$(filter address thread,$(TOOLS)),$(call built,$(tool),0)) \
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

# The wheel is built from the sdist, in isolation, as a user's pip would build it. Its build folder
# lies as deep as the others, so that ccache sees the same relative paths.
wheel:
	test -x $(PACKAGING)/pip || $(PYTHON) -m venv $(dir $(PACKAGING))
	$(PACKAGING)/pip install --quiet auditwheel build patchelf twine
	rm -rf build/dist
	JAXOPS_CUDA=$(WHEEL_CUDA) JAXOPS_ALL_GPUS=1 $(PACKAGING)/python -m build \
		-Cbuild-dir=build/cmake/wheel --outdir build/dist/raw
	PATH="$(abspath $(PACKAGING)):$$PATH" auditwheel repair -w build/dist build/dist/raw/*.whl
	$(PACKAGING)/twine check --strict build/dist/*.whl build/dist/raw/*.tar.gz
	mkdir -p dist
	mv build/dist/*.whl build/dist/raw/*.tar.gz dist

# The build's requirements, which pip would otherwise install in a new folder for each build. They
# are kept apart from .venv because they pin jaxlib.
build/compilers/installed-cuda%: pyproject.toml
	test -x $(COMPILERS)/pip || $(PYTHON) -m venv $(@D)
	$(COMPILERS)/pip install --quiet "scikit-build-core>=1" cmake ninja
	JAXOPS_CUDA=$* $(COMPILERS)/python -m scikit_build_core.build requires > $(@D)/requires.json
	$(COMPILERS)/python -c "import json; print(*json.load(open('$(@D)/requires.json')), sep='\n')" \
		> $(@D)/requirements.txt
	$(COMPILERS)/pip install --quiet --no-deps --requirement $(@D)/requirements.txt
	touch $@

# $(call build_variant,NAME,1 or 0 for CUDA). Only the files that an edit touches are recompiled.
define build_variant
	rm -rf build/$(1)
	PATH="$(abspath $(COMPILERS)):$$PATH" JAXOPS_CUDA=$(2) CMAKE_ARGS="$$CMAKE_ARGS "'$(CMAKE_$(1))' \
		pip wheel --no-build-isolation --no-deps -Cbuild-dir=build/cmake/$(1) -w build/$(1) .
	cd build/$(1) && $(abspath $(COMPILERS))/python -m zipfile --extract *.whl . && rm -r jaxops
	touch $@
endef

build/%/built-cuda0: $(SOURCES) build/compilers/installed-cuda0
	$(call build_variant,$*,0)

build/%/built-cuda1: $(SOURCES) build/compilers/installed-cuda1
	$(call build_variant,$*,1)

.venv/requirements-cuda%: pyproject.toml | build/plain/built-cuda%
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile "$$(echo build/plain/*.whl)[$(EXTRAS)]"
	touch $@

# The Python code runs from the checkout, so only the native code needs reinstalling.
.venv/installed-cuda%: build/plain/built-cuda% .venv/requirements-cuda%
	$(BIN)/pip install --quiet --force-reinstall --no-deps build/plain/*.whl
	rm -f .venv/installed-*
	touch $@
