PYTHON ?= python3
VENV ?= .venv
READY := $(VENV)/.installed

.PHONY: demo test lint docs

demo: $(READY)
	$(VENV)/bin/python examples/demo_data.py build/demo/deliveries.csv
	$(VENV)/bin/jaxkern tune build/demo/deliveries.csv --target minutes \
		-o build/demo/model.jk --report build/demo/report.html

test: $(READY)
	$(VENV)/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: docs
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Builds the manual. Open build/site/index.html.
docs: $(READY)
	$(VENV)/bin/mkdocs build --strict

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -e ".[dev]"
	touch $@
