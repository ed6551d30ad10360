PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-arm lint bench bench-peers

demo: $(VENV)/.sorter
	$(BIN)/spudsort demo

bench: $(VENV)/.sorter
	$(BIN)/spudsort bench

# CUTOUTS has `train` and `check` subdirectories. Each of CLIPS is a directory with a belt.avi and a site.yaml; the
# default clips are synthetic.
PEERS ?= out/peers
CUTOUTS ?= ../shared/data/cutouts
CLIPS ?= $(PEERS)/flat $(PEERS)/dense
MINUTES ?= 36

bench-peers: $(PEERS)/venv/.ready $(CLIPS)
	$(PEERS)/venv/bin/python benchmarks/peers/prepare.py $(CUTOUTS)/train $(PEERS) --minutes $(MINUTES)
	$(PEERS)/venv/bin/python benchmarks/peers/race.py $(CUTOUTS)/check $(PEERS) $(CLIPS)

$(PEERS)/flat $(PEERS)/dense: | $(PEERS)/venv/.ready
	$(PEERS)/venv/bin/spudsort demo --scene $(@F) --tubers 500 --record $@ --picture $@.jpg

$(PEERS)/venv/.ready: benchmarks/peers/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . --requirement $<
	touch $@

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-arm: $(VENV)/.sorter
	tests/arm/run.sh $(BIN) out/arm

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each target installs only the extras that it needs, so `make demo` does not install TensorFlow.
EXTRAS_sorter =
EXTRAS_test = [test,tools]
EXTRAS_lint = [lint,tools]

$(VENV)/.sorter $(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(EXTRAS_$*)'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
