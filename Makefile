PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SOURCES := setup.cfg setup.py constraints.txt $(wildcard mpcpack/*/*/*.[ch])
# Many tests start an interpreter, and each would compile mpcpack again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-programs lint test-slow test-hosts test-fhe test-install test-matrix conformance \
	conformance-operators conformance-slice pretrained bench clean

demo: $(VENV)/.demo
	$(BIN)/python launchers/logistic_regression.py

# These run whole programs: pytest sessions, the manual's examples, launchers and torch's exporters.
PROGRAMS := tests/testing/plugin tests/test_docs.py tests/launchers tests/models/export

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(addprefix --ignore ,$(PROGRAMS))

test-programs: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(PROGRAMS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/lint_patches.py mpcpack

# Everything that is marked slow, the next two included.
test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -m slow

# Parties in three network namespaces. Needs root, iproute2, nftables and tcpdump, and skips
# without them, except as root with CI set.
test-hosts: $(VENV)/.dev
	$(BIN)/python -m pytest -m slow -rs tests/hosts -k "not photograph"

# A wheel and a git URL, each in a new environment outside the checkout.
test-install: $(VENV)/.dev
	$(BIN)/python -m pytest -m slow tests/install

test-fhe:
	bash .ci/fhe

# The suite on the newest torch, on a Python from conda-forge, and on the declared floors.
test-matrix:
	bash .ci/matrix

conformance: conformance-operators
	$(BIN)/python conformance/run.py $(ARGS)

conformance-operators: $(VENV)/.dev
	$(BIN)/python conformance/operators.py

conformance-slice: $(VENV)/.dev
	$(BIN)/python conformance/run.py --slice
	$(BIN)/python conformance/operators.py --slice

pretrained: $(VENV)/.bench
	$(BIN)/python launchers/resnet_photograph.py
	$(BIN)/python launchers/distilbert_sentiment.py
	$(BIN)/python launchers/language_model.py distilbert/distilgpt2 "The key to a good secret is"
	$(BIN)/python launchers/lora_minilm.py

# One benchmark alone: make bench BENCHMARKS=launching
BENCHMARKS ?= engines two_party tables modules overflow launching packing wire hosts simulation \
	test_suites pytest_plugin growth weight_codecs deltas language torch_ops
bench: $(VENV)/.bench .venv-spu/.spu
	for name in $(BENCHMARKS); do $(BIN)/python bench/$$name.py || exit; done

clean:
	rm -rf .venv* build dist *.egg-info mpcpack/*/*/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

# The peer pins a JAX and a NumPy of its own.
.venv-spu/.spu:
	$(PYTHON) -m venv .venv-spu
	.venv-spu/bin/python -m pip install --quiet spu==0.9.5
	touch $@
