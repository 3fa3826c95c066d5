PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadgroup

.PHONY: demo test test-extras lint bench

demo: .venv/.base
	$(BIN)/gradrace race "(1-x)^2 + 100(y-x^2)^2" --start -1.2,1

test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(PYTEST) -m "not slow"

# The slow tests, and those that `make test` skips without Chromium, Triton or a Chinese font.
test-extras: .venv/.dev .venv/.ci
	$(PYTEST) -m slow
	$(PYTEST) tests/report tests/torch/optim/test_torch_back_ends.py \
		-k "test_page or chinese or triton"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev .venv/.bench
	$(BIN)/python -m benchmarks $(ONLY)

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.bench .venv/.ci: .venv/.%: .venv/.base
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
