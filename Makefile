# Any Python 3 will do here: it only installs uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
UV := .uv/bin/uv
BIN := .venv/bin
# Linux builds of PyTorch bring gigabytes of CUDA. To avoid that, set UV_TORCH_BACKEND=cpu.
INSTALL := $(UV) pip install --python $(BIN)/python --constraint constraints.txt
BUNDLE_DIGEST := graphlab/ui/static/bundle.sha256
NPM_PACKAGES := widgets/node_modules/.package-lock.json

# Paddle has no build for this project's Python, so it gets a second environment unless the caller names one.
ifeq ($(origin GRAPHLAB_PADDLE_PYTHON),undefined)
PADDLE_STAMP := .venv/paddle/.installed
PADDLE_PYTHON := $(CURDIR)/.venv/paddle/bin/python
check test test-all benchmarks: export GRAPHLAB_PADDLE_PYTHON := $(PADDLE_PYTHON)
lab: export GRAPHLAB_PADDLE_PYTHON := $(if $(wildcard $(PADDLE_STAMP)),$(PADDLE_PYTHON))
endif

.PHONY: lab setup bundle check test test-all lint benchmarks wheel check-wheel
.NOTPARALLEL:

lab: bundle .venv/.lab
	$(BIN)/jupyter lab --ip=127.0.0.1 --allow-root $(ARGS) notebooks/tour.ipynb

setup: bundle .venv/.dev $(PADDLE_STAMP) $(NPM_PACKAGES)

bundle: .venv/.created
	$(BIN)/python widgets/bundle.py

# PyTorch's idle threads spin by default, and two test processes would starve each other.
# uv installs no bytecode, so without a cache each kernel and worker would compile its libraries again.
PYTEST := OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile

test: lint
	$(PYTEST) -m "not extended" $(ARGS)

test-all: lint
	$(BIN)/mypy --num-workers 2 --platform win32 --cache-dir .mypy_cache/win32
	$(PYTEST) $(ARGS)

# The core of each package, without real models, compilers, exporters or a browser.
list_test_files = $(patsubst %,tests/$(1)/test_%.py,$(2))
QUICK_TESTS := tests/compatibility \
	$(call list_test_files,comparison,dump_reference output_pairing root_causes runtime_protocols) \
	$(call list_test_files,execution,input_variants profile step) \
	$(call list_test_files,formats/ncnn,feeds runtime shapes writer) \
	$(call list_test_files,formats/onnx,load shape_inference weights) \
	$(call list_test_files,formats/onnx/rules,rules) \
	$(call list_test_files,formats/torch,runtime) \
	$(call list_test_files,model,constants traits) \
	$(call list_test_files,rewriting,catalog dialects driver edits history) \
	$(call list_test_files,system,atomic_files source_files) \
	$(call list_test_files,ui,explorer graph_view requests)

check: lint
	$(PYTEST) --quiet $(QUICK_TESTS) $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --num-workers 2
	cd widgets && npm run --silent check

benchmarks: setup
	$(INSTALL) netron onnx-graphsurgeon onnxsim polygraphy
	$(BIN)/python benchmarks/run.py $(ARGS)

wheel: $(UV)
	$(UV) build

check-wheel: .venv/.created
	$(BIN)/python .ci/check_wheel.py --uv $(UV) $(ARGS)

# In this directory, pyenv's python3 fails unless the version in .python-version is installed.
$(UV):
	cd .. && $(PYTHON) -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet "uv>=0.14"

# An environment of another Python version is replaced. --seed adds pip, for %pip in notebooks.
.venv/.created: .python-version | $(UV)
	$(BIN)/python --version 2>/dev/null | grep -qF " $$(cat .python-version)." || $(UV) venv --clear --seed .venv
	touch $@

$(BUNDLE_DIGEST): | bundle

# An editable install holds a copy of the JupyterLab extension, so a new bundle is installed again.
.venv/.lab: .venv/.created pyproject.toml constraints.txt $(BUNDLE_DIGEST)
	$(INSTALL) --reinstall-package jupyter-graphlab --editable .
	touch $@

# OpenVINO's dependencies are its telemetry and an upper bound on NumPy, and it needs neither.
.venv/.dev: .venv/.lab
	$(INSTALL) --editable ".[torch,ncnn,litert,dev]"
	$(INSTALL) --no-deps openvino
	touch $@

# Paddle imports setuptools without requiring it.
.venv/paddle/.installed: .venv/.created
	$(UV) venv --quiet --no-project --clear --python ">=3.10,<3.14" .venv/paddle
	$(UV) pip install --python .venv/paddle/bin/python "paddlepaddle>=3.3.1" setuptools
	touch $@

$(NPM_PACKAGES): widgets/package-lock.json
	cd widgets && npm ci --include=dev --ignore-scripts --no-audit --no-fund
