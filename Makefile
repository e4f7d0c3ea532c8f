PYTHON_VERSION := $(shell cat .python-version)
# The first interpreter of that version: on PATH, or installed by pyenv or uv. `make PYTHON=...` overrides it.
PYTHON ?= $(shell for candidate in python$(PYTHON_VERSION) python3 python \
	"$$(pyenv prefix $(PYTHON_VERSION) 2>/dev/null)/bin/python" "$$(uv python find $(PYTHON_VERSION) 2>/dev/null)"; do \
	"$$candidate" --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' && echo "$$candidate" && break; done)
REQUIRED_PYTHON = "$(or $(PYTHON),$(error Python $(PYTHON_VERSION) is required: run `uv python install $(PYTHON_VERSION)` or get it from python.org))"
BIN := .venv/bin
# R comes from conda-forge, through micromamba or `make CONDA=conda`.
CONDA ?= micromamba
R_PREFIX := $(CURDIR)/.venv-r
R_PACKAGES := base bit64 broom callr generics haven lme4 nlme png posterior reticulate roxygen2 testthat tibble withr

.PHONY: docs demo test test-checked test-r slow lint bench bench-peers

demo: .venv/.installed
	rm -rf demo-output
	$(BIN)/longwise demo --out demo-output

test: .venv/.installed
	$(BIN)/pytest -q -n 2

test-checked: .venv/.installed
	LONGWISE_CHECKED=1 $(BIN)/pytest -q -n 2 tests/inference/density tests/inference/hmc

# R CMD check installs the package into an empty library, and runs the testthat tests. A warning is a failure.
test-r: export PATH := $(R_PREFIX)/bin:$(PATH)
test-r: export RETICULATE_PYTHON := $(CURDIR)/$(BIN)/python
test-r: export R_PROFILE_USER := $(CURDIR)/.ci/offline.Rprofile
test-r: .venv/.installed .venv-r/.installed
	rm -rf .venv-r/check && mkdir .venv-r/check
	cd .venv-r/check && R CMD build ../../r && R CMD check --no-manual longwise_*.tar.gz
	cd .venv-r/check/longwise.Rcheck && grep PASS tests/testthat.Rout && ! grep '^Status:.*WARNING' 00check.log

.venv-r/.installed: r/DESCRIPTION
	rm -rf .venv-r
	$(CONDA) create --quiet --yes --prefix "$(R_PREFIX)" --override-channels --channel conda-forge $(R_PACKAGES:%=r-%)
	touch $@

slow: .venv/.installed
	$(BIN)/pytest -q -m slow

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# To read it with search: python -m http.server --bind 127.0.0.1 --directory site
docs: .venv/.docs-installed
	PYTHONPATH=.ci $(BIN)/zensical build --clean --strict
	$(BIN)/python .ci/check_site.py

.venv/.docs-installed: .venv/.installed
	$(BIN)/python -m pip install --quiet --editable '.[docs]'
	touch $@

.venv/.installed: pyproject.toml .python-version
	$(REQUIRED_PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# For example: make bench SECTIONS="targets --repeats 1"
bench: .venv/.installed
	@$(BIN)/python -m benchmarks $(SECTIONS)

# Optional.
bench-peers:
	$(REQUIRED_PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers/requirements.txt
	$(CONDA) create --yes --prefix "$(CURDIR)/.venv-peers-r" --channel conda-forge r-rjags r-mcmcglmm r-rstanarm r-data.table \
		r-lme4 r-glmmtmb r-mmrm
