# Resolved only when an environment is created.
PYTHON ?= $$(scripts/find-python)
VENV ?= .venv
EXTRAS ?= dev
BIN := $(VENV)/bin
# pip compiles no module, so each process would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE
# Processes that build the same network compile it once.
SHARED := JAX_COMPILATION_CACHE_DIR=$(CURDIR)/build/jax
# The tests' networks are so small that optimising them would take longer than running them.
QUICK := XLA_FLAGS=--xla_backend_optimization_level=0 JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0.1
PYTEST := OPENBLAS_NUM_THREADS=1 $(SHARED) $(QUICK) $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile
NETWORK_TESTS := tests/networks tests/support tests/classification tests/test_saving.py \
	tests/priors/test_network_prior.py tests/recovery/test_learning_images.py \
	tests/recovery/test_plug_and_play.py tests/sensing/test_learned_sensor.py

.PHONY: demo test test-all lint doc test-install test-jax test-torch test-tensorflow test-oldest clean

# In an environment of its own, without the tools for tests and the manual.
demo:
	$(MAKE) VENV=$(VENV)-demo EXTRAS=plot $(VENV)-demo/installed
	MPLBACKEND=agg $(VENV)-demo/bin/python -W ignore:FigureCanvasAgg -c "import runpy, matplotlib.pyplot as plt; \
		runpy.run_path('examples/digits/plot_digits.py'); plt.savefig('demo.png')"

test: $(VENV)/installed
	$(PYTEST) -m "not (slow or broad)" $(ARGS)

test-all: $(VENV)/installed
	$(PYTEST) $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

doc: $(VENV)/installed
	$(SHARED) $(BIN)/sphinx-build --fail-on-warning --quiet $(ARGS) doc doc/_build

test-install:
	python="$(PYTHON)" && PYTHON="$$python" .ci/check-install

test-jax: $(VENV)/installed
	KERAS_BACKEND=jax $(PYTEST) $(NETWORK_TESTS)

# Each of these has an environment of its own.
test-torch: PINS ?= torch onnxscript
test-tensorflow: PINS ?= tensorflow

test-torch test-tensorflow: test-%:
	$(MAKE) VENV=$(VENV)-$* EXTRAS=test PINS="$(PINS)" $(VENV)-$*/installed
	KERAS_BACKEND=$* $(MAKE) VENV=$(VENV)-$* test-all ARGS="$(NETWORK_TESTS) $(ARGS)"

test-oldest:
	$(MAKE) VENV=$(VENV)-oldest EXTRAS=test PINS=uv $(VENV)-oldest/installed
	$(VENV)-oldest/bin/uv pip install --quiet --python $(VENV)-oldest --upgrade \
		--resolution lowest-direct --editable ".[test]"
	$(MAKE) VENV=$(VENV)-oldest test-all

clean:
	rm -rf $(VENV) $(VENV)-* build demo.png *.egg-info doc/_build doc/gallery doc/generated

$(VENV)/installed: pyproject.toml .python-version
	python="$(PYTHON)" && "$$python" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS)]" $(PINS)
	touch $@
