# Each target makes what it needs: an environment in .venv, and a build that is installed into it.
#   make demo [ARGS="book.txt --steps 500"]   train a small model with turnout and with the stock experts
#   make test [ARGS="-k router"]              the C++ and Python tests, on the GPU too if there is one
#   make test-hosts [HOSTS=torchtitan]        the adapters, in pinned releases of the real hosts
#   make lint                                 formatters, linters and the type checker
#   make reference                            docs/reference, from the docstrings and headers
#   make wheel                                a manylinux wheel in dist/
#   make check-wheel [ARGS="bare jax"]        that wheel in new environments, for each of PYTHONS
#   make sanitize-cpu                         the C++ tests and the fuzz, under AddressSanitizer and UBSan
#   make sanitize-gpu [TOOLS=memcheck]        every kernel under compute-sanitizer
# CMAKE_ARGS goes to CMake, as in CMAKE_ARGS=-DTURNOUT_CUDA=OFF.

PYTHON ?= python3
VENV ?= .venv
BUILD ?= build/package
SANITIZED_BUILD ?= build/sanitized
TOOLS ?= memcheck initcheck synccheck
HOSTS ?= $(patsubst tests/hosts/%/requirements.txt,%,$(wildcard tests/hosts/*/requirements.txt))

BIN := $(abspath $(VENV))/bin
export PYTHON
export PATH := $(BIN):$(PATH):/usr/local/cuda/bin:$(abspath $(VENV))/nvcc/nvidia/cu13/bin
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CMAKE_CUDA_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

# What tools/environment.sh may have had to unpack. These are expanded once it has run.
DEBIAN := $(abspath $(VENV))/debian/usr
PYTHON_HEADERS = $(shell ls -d $(DEBIAN)/include/python3* 2> /dev/null)
BUILD_OPTIONS = --verbose --no-build-isolation --no-deps -Cbuild-dir=$(BUILD) \
	-Ccmake.define.CMAKE_PREFIX_PATH=$(DEBIAN) \
	$(if $(PYTHON_HEADERS),-Ccmake.define.Python_INCLUDE_DIR=$(PYTHON_HEADERS) \
		"-Ccmake.define.CMAKE_CXX_FLAGS=-idirafter $(DEBIAN)/include")

C_FOLDERS := include src bindings tests examples

.PHONY: demo test test-hosts lint reference wheel check-wheel sanitize-cpu sanitize-gpu install install-with-tests clean
.NOTPARALLEL:

demo: install
	$(BIN)/turnout demo $(ARGS)

test: install-with-tests
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(BIN)/python -m pytest $(ARGS)

test-hosts: install-with-tests
	for host in $(HOSTS); do tools/test_host.sh $(VENV) $(VENV)/hosts/$$host $$host $(ARGS) || exit; done

# clang-tidy reads the build's compile commands, and takes omp.h from the compiler.
lint: $(VENV)/has-lint install-with-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	find $(C_FOLDERS) -regex '.*\.\(h\|c\|cpp\|cu\|cuh\)' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	find $(C_FOLDERS) -name '*.cpp' | xargs -n 1 -P $$(nproc) $(BIN)/clang-tidy --quiet -p $(BUILD) \
		--extra-arg=-idirafter$$($(CXX) -print-file-name=include)
	find $(C_FOLDERS) -name '*.c' | xargs -I {} $(BIN)/clang-tidy --quiet {} -- -Iinclude \
		-isystem $$(sed -n 's/^TURNOUT_DLPACK_INCLUDE:PATH=//p' $(BUILD)/CMakeCache.txt)

reference: $(VENV)/has-test
	$(BIN)/python tools/reference.py

# auditwheel finds the oldest C library that the wheel runs on, and tags it for that.
wheel: $(VENV)/has-demo $(VENV)/has-nvcc $(VENV)/has-wheel
	rm -rf $(BUILD)/wheel
	$(BIN)/python -m pip wheel $(BUILD_OPTIONS) -Ccmake.define.TURNOUT_TESTS=OFF --wheel-dir $(BUILD)/wheel .
	$(BIN)/auditwheel repair --wheel-dir dist $(BUILD)/wheel/*.whl

check-wheel: wheel
	FRAMEWORKS=$(abspath $(VENV)) tools/check_wheel.sh $$(ls -t dist/*.whl | head -1) $(ARGS)

# It is also a build with no CUDA and no Python extension. The tests run side by side, so their idle
# threads must not spin.
sanitize-cpu: $(VENV)/has-demo $(VENV)/has-test
	$(BIN)/cmake -S . -B $(SANITIZED_BUILD) -G Ninja -DTURNOUT_SANITIZE=ON -DTURNOUT_TESTS=ON \
		-DTURNOUT_CUDA=OFF -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_PREFIX_PATH=$(DEBIAN)
	$(BIN)/cmake --build $(SANITIZED_BUILD) --parallel $$(nproc)
	OMP_WAIT_POLICY=passive $(BIN)/ctest --test-dir $(SANITIZED_BUILD) --parallel $$(nproc) \
		--output-on-failure --no-tests=error

# initcheck has to see PyTorch's kernels write, so it watches all kernels.
sanitize-gpu: install-with-tests
	for tool in $(TOOLS); do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$$([ $$tool = initcheck ] || echo --kernel-name kns=turnout) \
			$(BIN)/python -m pytest -m gpu tests/pytorch/test_every_kernel.py $(ARGS) || exit; \
	done

# Both use one build folder, so the library is compiled once.
install: $(VENV)/has-demo $(VENV)/has-nvcc
	$(BIN)/python -m pip install $(BUILD_OPTIONS) -Ccmake.define.TURNOUT_TESTS=OFF .

install-with-tests: $(VENV)/has-demo $(VENV)/has-nvcc $(VENV)/has-test
	$(BIN)/python -m pip install $(BUILD_OPTIONS) -Ccmake.define.TURNOUT_TESTS=ON .

$(VENV)/has-%: pyproject.toml tools/environment.sh
	tools/environment.sh $(VENV) $*
	touch $@

clean:
	rm -rf $(BUILD) $(SANITIZED_BUILD) dist
