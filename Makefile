# uv finds or fetches the Python in .python-version. Without uv on the PATH, a private copy is installed.
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin
# Otherwise the first search spends part of its budget compiling the libraries.
export UV_COMPILE_BYTECODE ?= 1

.PHONY: install demo test test-static test-suite test-cluster test-slurm

install: .venv/installed

demo: install
	$(BIN)/python -m search.run --demo --out runs/demo

test: install
	$(MAKE) --jobs 2 --no-print-directory test-static test-suite

test-static: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

test-suite: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# These two need root, and the Debian packages that docs/cluster.md names.
test-cluster: install
	$(BIN)/pytest tests/cluster/ray_up.py

test-slurm: install
	$(BIN)/pytest tests/cluster/slurm.py

.venv/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --allow-existing
	$(UV) pip install --python .venv --editable . --group dev
	touch $@

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv
