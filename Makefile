# uv finds or fetches the Python in .python-version. Without uv on the PATH, a private copy is installed.
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin

.PHONY: install demo test test-cluster test-slurm

install: .venv/installed

demo: install
	$(BIN)/python -m search.run --demo --out runs/demo

test: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# These two need root, and the Debian packages that docs/cluster.md names.
test-cluster: install
	$(BIN)/pytest tests/cluster/ray_up.py

test-slurm: install
	$(BIN)/pytest tests/cluster/slurm.py

.venv/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --allow-existing
	$(UV) pip install --python .venv --compile-bytecode --editable . --group dev
	touch $@

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv
