PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
QUARTO := $(CURDIR)/.quarto-env

.PHONY: demo test lint export check-export outputs docs bench

$(READY): settings.ini setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/doctorai demo --out demo --overwrite

# One thread a process: the tests are small, and processes that share cores slow each other down.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test data_prep
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ruff check --isolated --select F doctorai
	$(BIN)/mypy

export: $(READY)
	$(BIN)/nbdev-clean
	find doctorai -name '*.py' ! -name __init__.py -delete
	$(BIN)/nbdev-export

check-export: export
	git diff --exit-code -- doctorai nbs
	test -z "$$(git ls-files --others --exclude-standard doctorai)"

outputs: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --save
	$(BIN)/nbdev-clean

# Uses Quarto if it is installed, and otherwise takes it from conda-forge.
docs: $(READY)
	command -v quarto || test -d "$(QUARTO)" || micromamba create --yes --quiet -p "$(QUARTO)" -c conda-forge quarto
	PATH="$(CURDIR)/$(BIN):$$PATH" $(if $(shell command -v quarto),,micromamba run -p "$(QUARTO)") nbdev-docs

bench: $(READY)
	$(BIN)/python -m benchmarks
