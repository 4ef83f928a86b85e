PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
READY := .venv/ready
LOWER := .venv-lower
QUARTO := $(CURDIR)/.quarto-env

.PHONY: demo test lower lint export check-export outputs docs bench

$(INSTALLED): settings.ini setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(READY): $(INSTALLED)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/doctorai demo --out demo --overwrite

# One thread a process: the tests are small, and processes that share cores slow each other down.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test data_prep
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests again, with each requirement at its lower bound.
lower:
	$(PYTHON) -m venv --clear $(LOWER)
	sed -n '/^ *#/!s/>=/==/p' settings.ini > $(LOWER)/bounds.txt
	$(LOWER)/bin/pip install --quiet --constraint $(LOWER)/bounds.txt --editable ".[test]"
	OMP_NUM_THREADS=1 $(LOWER)/bin/pytest --numprocesses 2 --dist loadfile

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
	$(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(TOPICS)
