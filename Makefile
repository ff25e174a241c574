# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
# Every package is installed in the version that the tests last passed with.
LOCK := tests/versions.txt
INSTALL := $(BIN)/pip install -q -c $(LOCK)
CORE := $(wildcard qtool/native/*.[ch])
CROSS_BUILD := _PYTHON_HOST_PLATFORM=win-amd64 CMAKE_ARGS="-DCMAKE_SYSTEM_NAME=Windows \
	-DCMAKE_SYSTEM_PROCESSOR=AMD64 -DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc"
C_SOURCES := $(CORE) $(wildcard qtool/cl/*.cl tests/*.c)

.PHONY: demo driver lock test test-oldest test-toolchain test-consumers test-windows windows-wheel lint format docs bench clean

demo: driver
	mkdir -p build/demo
	$(BIN)/python -c "import numpy as np; np.save('build/demo/in.npy', np.random.default_rng(0).uniform(0, 120, (2048, 2048)).astype('float32'))"
	cd build/demo && PATH="$(CURDIR)/$(BIN):$$PATH" qtool quantize in.npy --scale 0.5 --offset 1 --device cl

test: driver .venv/with-test
	$(BIN)/pytest -q -n auto

# Installs the `opencl` extra, unless a driver on this machine runs a kernel already.
driver: .venv/installed
	@$(BIN)/python -c "import qtool; qtool.cast([1.5], 'int8', device='cl')" 2> /dev/null \
		|| $(MAKE) --no-print-directory .venv/with-opencl

# Installs and runs qtool with each dependency at its lower bound. The C core depends on none of
# them and is slow to build, so it is copied.
test-oldest: .venv/installed
	$(PYTHON) -m venv --clear .venv-oldest
	$(PYTHON) .ci/oldest.py > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install -q -r .venv-oldest/pins.txt $$(grep -E '^(hypothesis|pytest)==' $(LOCK)) cmake
	CMAKE_ARGS=-DCMAKE_C_COMPILER=NOTFOUND .venv-oldest/bin/pip install -q --no-build-isolation --no-deps .
	cp qtool/native/*.so .venv-oldest/lib/python*/site-packages/qtool/native/
	.venv-oldest/bin/pytest -q tests/project/test_dependencies.py

# Needs the system packages that .ci/run installs.
test-toolchain: driver .venv/with-test
	$(BIN)/pytest -q -n auto -m toolchain

test-consumers: .venv/with-test .venv/with-consumers .llama-cpp/installed .vllm/installed
	$(BIN)/pytest -q -m consumers

# Needs mingw-w64.
windows-wheel: | $(BIN)/pip
	rm -rf build/windows
	$(CROSS_BUILD) $(BIN)/pip wheel -q --no-deps -w build/windows .

# Needs Wine and micromamba too.
test-windows: windows-wheel .venv/with-test .wine/installed
	rm -rf .wine/packages
	$(INSTALL) --no-compile --platform win_amd64 --python-version 3.11 --only-binary :all: \
		--target .wine/packages build/windows/*.whl colorama hypothesis ml_dtypes pytest
	$(BIN)/pytest -q -m windows

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/mypy

format: .venv/with-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES)

# Rewrites the parts of the docs that come from the code.
docs: .venv/installed
	$(BIN)/python docs/generate.py

bench: .venv/with-test .venv/with-consumers .llama-cpp/installed .venv-llmcompressor/installed
	QTOOL_BENCHMARK_LLMCOMPRESSOR=.venv-llmcompressor/bin/python $(BIN)/python -m benchmarks $(SUITES)

# Takes the newest version of every package, and locks them. Run .ci/run before committing that.
lock: clean
	: > $(LOCK)
	$(MAKE) .venv/with-opencl .venv/with-test .venv/with-lint .venv/with-consumers .vllm/installed
	PYTHONPATH=.vllm/needs $(BIN)/python .ci/versions.py > $(LOCK)

clean:
	rm -rf .venv .venv-oldest .venv-llmcompressor .llama-cpp .vllm .wine build qtool/native/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml CMakeLists.txt $(CORE) $(LOCK) | $(BIN)/pip
	$(INSTALL) -e .
	touch $@

.venv/with-%: pyproject.toml $(LOCK) | .venv/installed
	$(BIN)/python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	$(INSTALL) -r $@.txt
	mv $@.txt $@

.venv-llmcompressor/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==2.13.0 llmcompressor
	touch $@

# The build whose bytes the tests have recorded. Needs micromamba.
.llama-cpp/installed:
	micromamba create -q -y -p "$(CURDIR)/$(@D)" --override-channels -c conda-forge 'llama.cpp=9222=cpu*'
	touch $@

# Python for Windows. Later versions crash in Debian's Wine.
.wine/installed:
	micromamba create -q -y -p "$(CURDIR)/$(@D)/python" --platform win-64 --override-channels \
		-c conda-forge python=3.11
	WINEPREFIX="$(CURDIR)/$(@D)/prefix" WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml= wine winecfg -v win10
	touch $@

# vLLM's Python code, with the few of its dependencies that it needs to build a model.
.vllm/installed: | $(BIN)/pip
	$(BIN)/pip install -q --no-compile --target $(@D) --no-deps vllm==0.35.0
	$(INSTALL) --no-compile --target $(@D)/needs aiohttp blake3 cachetools cbor2 cloudpickle \
		einops msgspec openai prometheus_client py-cpuinfo pybase64 pyzmq
	touch $@
