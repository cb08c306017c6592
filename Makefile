# Python 3.12 if it is on hand, or else python3. Override with `make PYTHON=...`.
# Looking from / keeps pyenv from insisting on .python-version where 3.12 is not installed.
PYTHON ?= $(shell python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null \
	|| (cd / && python3 -c 'import sys; print(sys.executable)'))
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs notebook benchmarks

demo: $(VENV)/.data
	$(BIN)/structural run models/yogurt_merger.toml --out results

# Tests in one file share fits and compiled programs, and each worker has only one core for its linear algebra.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.data
	$(BIN)/python docs/build_api.py

notebook: $(VENV)/.dev
	TQDM_DISABLE=1 PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

# The other families need peers in environments of their own: docs/performance.md has their commands.
benchmarks: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/choice_speed.py
	$(BIN)/python benchmarks/merger_coverage.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp file for each extra in pyproject.toml.
$(VENV)/.data $(VENV)/.test $(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
