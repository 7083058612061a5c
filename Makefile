# `make demo` and `make test` do all their own set-up, into .venv and build/.

export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Packages are installed uncompiled. Without a cache of bytecode, every process would compile torch and transformers anew.
unexport PYTHONDONTWRITEBYTECODE
VENV_PYTHON := .venv/bin/python
BUILD := build/dev
EXTRAS := test
PIP_INSTALL := $(VENV_PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile
BUILD_SETTINGS := build-dir=$(BUILD) cmake.define.TINSMITH_EMULATOR=ON cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON \
  'install.components=python;developer'
NATIVE_SOURCES := CMakeLists.txt $(shell find cmake csrc include tools/emulator)

.PHONY: demo test test-cpp build clean

demo: build
	$(VENV_PYTHON) -m tinsmith demo

test: test-cpp
	$(VENV_PYTHON) -m pytest --quiet --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-cpp: build
	.venv/bin/cmake -S . -B $(BUILD) -DTINSMITH_TESTS=ON --log-level=WARNING
	.venv/bin/cmake --build $(BUILD)
	.venv/bin/ctest --test-dir $(BUILD) --output-on-failure --parallel 2

build: .venv/installed

.venv/ready: tools/setup.sh
	@tools/setup.sh
	@touch $@

.venv/installed: .venv/ready pyproject.toml $(NATIVE_SOURCES)
	@echo "Building Tinsmith." >&2
	@$(PIP_INSTALL) --no-build-isolation --editable '.[$(EXTRAS)]' $(addprefix --config-settings=,$(BUILD_SETTINGS))
	@touch $@

clean:
	rm -rf build .venv/installed
