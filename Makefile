PYTHON ?= python3
RESULTS ?= benchmarks/results
SLOWDOWN ?= 1
BIN := .venv/bin

.PHONY: demo test lint bench simulate gpu-check

demo: .venv/runtime.installed
	$(BIN)/ncf-fast demo

test: .venv/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --gpu; fi

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.installed
	$(BIN)/pytest benchmarks

simulate: .venv/runtime.installed
	PYTHONPATH=tests $(BIN)/python -m simulator $(DATA)

# Installs nothing: it is for a machine with a GPU, its own Python packages, and no network.
gpu-check:
	PYTHONPATH=.:kernels:benchmarks:$$PYTHONPATH $(PYTHON) benchmarks/gpu_check.py --results $(RESULTS) --slowdown $(SLOWDOWN) $(DATA)

.venv/%.installed: requirements/%.txt requirements/runtime.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r $< -e .
	touch $@
