# The front door. CMake does the building, and scripts/setup.sh installs what is missing.
BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 300
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/retensor
TOOLS = $(CACHE)/test/bin
export RETENSOR_CACHE = $(CACHE)
MAKEFLAGS += --no-print-directory

# $(call cmake_build,FOLDER,OPTIONS)
cmake_build = cmake -S . -B $(1) --log-level=WARNING $(2) >/dev/null && cmake --build $(1) -j $(JOBS)
# The package goes in $(BUILD)/python, for the tests' interpreter, and is installed nowhere.
WITH_PYTHON = -DRETENSOR_PYTHON=ON -DPython_EXECUTABLE=$(TOOLS)/python

.PHONY: all install wheel demo test test-setup test-c test-threads test-neon test-python test-gpu lint bench fuzz clean
.NOTPARALLEL:

all:
	@scripts/setup.sh build
	@$(call cmake_build,$(BUILD))

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"

wheel: test-setup
	@scripts/wheel.sh $(TOOLS) $(BUILD)/wheels

demo: all
	@scripts/demo.sh $(BUILD)

test: test-c test-threads test-neon test-python lint

test-setup:
	@scripts/setup.sh test

test-c: test-setup
	@$(call cmake_build,$(BUILD)/sanitize,-DRETENSOR_TESTS=ON -DRETENSOR_WERROR=ON \
		-DRETENSOR_SANITIZE=address$(comma)undefined)
	cd $(BUILD)/sanitize && ctest -j $(JOBS) --output-on-failure

test-threads: test-setup
	tests/c/threads.sh $(BUILD)/threads

test-neon: test-setup
	tests/kernels/neon.sh

test-python: test-setup
	@$(call cmake_build,$(BUILD),$(WITH_PYTHON))
	RETENSOR=$(abspath $(BUILD))/retensor $(TOOLS)/pytest -n $(JOBS) --dist loadfile $(PYTEST)

# Without a GPU, each of the three steps skips and says why.
test-gpu: test-setup
	@$(call cmake_build,$(BUILD),-DRETENSOR_TESTS=ON $(WITH_PYTHON))
	cd $(BUILD) && ctest --verbose -R cuda_on_gpu
	RETENSOR=$(abspath $(BUILD))/retensor $(TOOLS)/pytest -rs tests/python/test_cuda.py
	RETENSOR=$(abspath $(BUILD))/retensor $(TOOLS)/python bench/run.py cuda

lint: test-setup
	@scripts/lint.sh $(BUILD) $(TOOLS)

bench: test-setup
	@$(call cmake_build,$(BUILD),-DRETENSOR_TESTS=ON $(WITH_PYTHON))
	RETENSOR=$(abspath $(BUILD))/retensor $(TOOLS)/python bench/run.py $(BENCH)

fuzz:
	@scripts/setup.sh fuzz
	@$(call cmake_build,$(BUILD)/fuzzing,-DCMAKE_C_COMPILER=clang -DRETENSOR_FUZZ=ON \
		-DRETENSOR_SANITIZE=address$(comma)undefined) --target fuzzer
	@fuzz/run.sh $(BUILD)/fuzzing $(FUZZ_SECONDS) $(FUZZ)

clean:
	rm -rf $(BUILD)

comma := ,
