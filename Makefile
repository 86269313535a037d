PYTHON ?= python3
BIN := .venv/bin
CHART := deploy/helm/gpuyard

.PHONY: demo test conformance lint bench reference chart install

demo: install
	$(BIN)/gpuyard demo

# A worker more than two cores, since the live tests often wait.
test: install
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 3 --dist loadfile

conformance: install
	@test -d '$(PEERS)' || { echo 'Give PEERS=folder, as docs/evidence.md lays it out.'; exit 2; }
	GPUYARD_PEERS='$(PEERS)' $(BIN)/pytest tests/conformance

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(if $(TRACES),--traces '$(TRACES)') $(if $(PEERS),--peers '$(PEERS)') $(ONLY)

reference: install
	$(BIN)/python -m docs.generate
	$(BIN)/python -m benchmarks.charts

# A chart can read no file outside its folder, so it holds copies.
chart: install
	$(BIN)/gpuyard crds > $(CHART)/files/crds.yaml
	$(BIN)/gpuyard policy > $(CHART)/files/policy.yaml
	$(BIN)/gpuyard roles > $(CHART)/files/roles.yaml
	cp deploy/monitoring/alerts.yaml $(CHART)/files

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
