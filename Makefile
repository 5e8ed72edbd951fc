# Each target builds the environment that it needs. PYTHON=python3.12 picks the interpreter.
DEV = $(shell PYTHON=$(PYTHON) scripts/env.sh dev || echo /the-environment-could-not-be-built)/bin
PYTHON ?= python3
export PYTHON

.PHONY: demo docs test environments lint test-unit test-hosts test-package test-horovod test-tpu
.PHONY: test-gpu bench faults faults-launchers faults-saves

demo:
	$(DEV)/python examples/demo.py

docs:
	$(DEV)/sphinx-build --quiet --fail-on-warning --builder html docs build/docs

# Tests spend much of their time waiting, so suites run side by side. Horovod keeps the cores busy by itself.
test: environments
	$(MAKE) --jobs=2 docs lint test-package
	$(MAKE) test-horovod
	$(MAKE) --jobs=2 test-unit test-tpu test-hosts

# Horovod compiles while the others install.
environments:
	scripts/env.sh horovod --only-build & horovod=$$!; \
	scripts/env.sh dev && scripts/env.sh xla; others=$$?; \
	wait $$horovod && exit $$others

lint:
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/pyright --pythonpath $(DEV)/python

test-unit:
	$(DEV)/pytest -n logical --maxprocesses 8 --dist loadfile --backend gloo --backend threads \
		-m "not (hosts or package or horovod or tpu or gpu)"

# Where no network namespace can be made they skip, and -rs gives the reason.
test-hosts:
	$(DEV)/pytest -rsfE -m hosts tests/hosts

test-package:
	$(DEV)/pytest -m package tests/test_package.py

# An idle Horovod job keeps the processor busy, so the world sizes take turns.
test-horovod:
	tests/run_horovod_tests.sh -k "not horovod3"
	tests/run_horovod_tests.sh -k horovod3

test-tpu:
	tests/run_tpu_tests.sh

test-gpu:
	tests/run_gpu_tests.sh

bench:
	$(DEV)/python benchmarks/speed $(ARGS)
	$(DEV)/python benchmarks/speed/pauses.py
	$(DEV)/python benchmarks/speed/memory.py
	$(DEV)/python benchmarks/detection.py
	$(DEV)/python benchmarks/fid_memory.py
	$(DEV)/python benchmarks/analysis.py
	$(DEV)/python benchmarks/growth.py
	$(DEV)/python benchmarks/scale.py
	$(DEV)/python benchmarks/stopping.py
	$(DEV)/python benchmarks/shards.py
	$(DEV)/python benchmarks/watchdog.py
	$(DEV)/python benchmarks/saving.py

faults: faults-launchers faults-saves

faults-launchers:
	"$$(scripts/env.sh horovod)/bin/python" benchmarks/faults --trials 200 \
		--xla-python "$$(scripts/env.sh xla)/bin/python" $(ARGS)

# Only the dev environment has s3fs and an S3 server.
faults-saves:
	$(DEV)/python benchmarks/faults --saves --trials 72 $(ARGS)
