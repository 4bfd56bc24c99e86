PYTHON ?= python3
VENV ?= .venv
FUZZ_SECONDS ?= 300
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --constraint $(CONSTRAINTS)

.PHONY: demo test test-all floors docs packages sweep faults fuzz lint measure experiments networks benchmark install

demo: install
	$(BIN)/hushtorch demo

# Where Python may not write bytecode, each party that a test starts would compile the source again.
test: install
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

# `make test`, and then the tests that it leaves out for their time.
test-all: test
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

# A few tests, with the lowest version of each dependency that pyproject.toml allows.
floors: install
	scripts/try-floors.sh $(BIN)/python

docs: install
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

packages: install
	scripts/try-packages.sh $(BIN)/python

# All of torch's op_db and module_db, and 5,000 random programs. The tests run a sample of each.
sweep: install
	$(BIN)/pytest --everything tests/remote/test_torchs_databases.py
	$(BIN)/pytest --everything tests/encrypted/test_module_db.py --table docs/modules.md
	$(BIN)/pytest -s --programs 5000 tests/encrypted/test_random_programs.py

# Kills, freezes and cuts off parties in the middle of training. `make test-all` runs four trials.
faults: install
	$(BIN)/pytest -s --trials 100 tests/deployment/test_faults.py

# Each target runs for FUZZ_SECONDS. The corpus, and any input that fails, are left in build/fuzz.
fuzz: install .venv-atheris/installed
	for target in handshake frames commands; do \
		PYTHONPATH=.venv-atheris $(BIN)/python fuzz/run.py $$target \
			-max_total_time=$(FUZZ_SECONDS) || exit 1; \
	done
	$(BIN)/python fuzz/ops.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

# The long checks of accuracy and memory. MNIST names a folder with the four idx files.
measure: install
	$(BIN)/python benchmarks/measure.py $(if $(MNIST),--mnist "$(MNIST)")

# The federated experiments. SHAKESPEARE names a text file of plays.
experiments: install
	$(BIN)/python benchmarks/experiments.py $(if $(MNIST),--mnist "$(MNIST)") \
		$(if $(SHAKESPEARE),--shakespeare "$(SHAKESPEARE)")

# AriaNN's networks. MNIST, CIFAR10 and PHOTOS name folders, the last with any eight photographs.
networks: install
	$(BIN)/python benchmarks/networks.py --mnist "$(MNIST)" --cifar10 "$(CIFAR10)" --photos "$(PHOTOS)"

# BASELINE names the interpreter of another installation of hushtorch, to time in turns with this one.
benchmark: install .venv-crypten/installed .venv-spu/installed .venv-prix/installed \
		.venv-sycret/installed .venv-pfl/installed
	$(BIN)/python benchmarks/pointers.py
	$(BIN)/python benchmarks/run.py --crypten-python .venv-crypten/bin/python \
		--spu-python .venv-spu/bin/python --prix-python .venv-prix/bin/python \
		$(if $(BASELINE),--baseline-python "$(BASELINE)") --json build/benchmark.json
	$(BIN)/python benchmarks/chart.py build/benchmark.json docs/speed-up.svg
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/keys.py --sycret-python .venv-sycret/bin/python
	$(BIN)/python benchmarks/links.py
	$(BIN)/python benchmarks/relay.py
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/join.py
	$(BIN)/python benchmarks/federated.py --pfl-python .venv-pfl/bin/python
	$(BIN)/python benchmarks/krum.py

install: $(VENV)/installed

# torch goes in first and alone, so that no other package picks its version.
$(VENV)/installed: pyproject.toml constraints.txt $(wildcard native/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) torch
	$(PIP) --editable ".[dev]"
	touch $@

# CrypTen's own requirements name packages that no longer install, and it runs without them.
.venv-crypten/installed: constraints.txt
	$(PYTHON) -m venv .venv-crypten
	.venv-crypten/bin/pip install --quiet --constraint constraints.txt torch
	.venv-crypten/bin/pip install --quiet numpy omegaconf onnx pyyaml
	.venv-crypten/bin/pip install --quiet --no-deps crypten==0.4.1
	touch $@

# Only a folder of packages: the fuzzer runs in the project's own environment.
.venv-atheris/installed: | install
	$(BIN)/pip install --quiet --target .venv-atheris atheris==3.0.0
	touch $@

.venv-spu/installed:
	$(PYTHON) -m venv .venv-spu
	.venv-spu/bin/pip install --quiet spu==0.9.5
	touch $@

.venv-prix/installed:
	$(PYTHON) -m venv .venv-prix
	.venv-prix/bin/pip install --quiet prix-jax==0.2.0 jax==0.10.2
	touch $@

.venv-sycret/installed:
	$(PYTHON) -m venv .venv-sycret
	.venv-sycret/bin/pip install --quiet sycret==0.2.8
	touch $@

.venv-pfl/installed: constraints.txt
	$(PYTHON) -m venv .venv-pfl
	.venv-pfl/bin/pip install --quiet --constraint constraints.txt torch
	.venv-pfl/bin/pip install --quiet pfl==0.6.0
	touch $@
