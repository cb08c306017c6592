# Python 3.12 if it is on hand, or else python3. Override with `make PYTHON=...`.
# Looking from / keeps pyenv from insisting on .python-version where 3.12 is not installed.
PYTHON ?= $(shell python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null \
	|| (cd / && python3 -c 'import sys; print(sys.executable)'))
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint install docs api site notebook benchmarks

demo: $(VENV)/.data
	$(BIN)/structural run models/yogurt_merger.toml --out results

# Tests in one file share fits and compiled programs, and each worker has only one core for its linear algebra.
test: $(VENV)/.test
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Everything that the other targets need, benchmarks aside. After it they can run side by side.
install: $(VENV)/.dev
	touch $(VENV)/.data $(VENV)/.test $(VENV)/.docs

docs: api
	$(MAKE) site

api: $(VENV)/.data
	$(BIN)/python docs/build_api.py

site: $(VENV)/.docs
	rm -rf build/site
	$(BIN)/python docs/build_site.py build/site
	@echo "The site is at build/site/index.html"

notebook: $(VENV)/.dev
	TQDM_DISABLE=1 PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

# The other families need peers in environments of their own: docs/performance.md has their commands.
benchmarks: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/choice_speed.py
	$(BIN)/python benchmarks/merger_coverage.py

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# One stamp file for each extra in pyproject.toml. uv is the faster, but only pip reads a mirror from pip's settings.
$(addprefix $(VENV)/., data test docs dev benchmarks): $(VENV)/.%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -e '.[$*]' \
		|| $(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
