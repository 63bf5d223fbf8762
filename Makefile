VENV ?= .venv
BIN := $(VENV)/bin
FIT_TENSORRT := $(BIN)/python scripts/fit_tensorrt.py

PEER := .venv-peer
TRITON := .venv-triton
MEDIAMTX := .venv-mediamtx
RELEASES := .venv-releases

# A Jetson's TensorRT comes with JetPack, for the system's own Python, and cannot be installed by pip.
ifneq (,$(findstring tegra,$(shell uname -r)))
PYTHON ?= /usr/bin/python3
VENV_OPTIONS := --system-site-packages
CONSTRAINTS := --constraint constraints-jetson.txt
endif
PYTHON ?= python3

.PHONY: run test lint pytest gpu-check peer triton mediamtx releases

run: $(VENV)/.installed
	$(FIT_TENSORRT)
	$(BIN)/tfexport build --imgsz 640 --fp16

test: | $(BIN)/python
	-$(MAKE) --no-print-directory --jobs 2 --keep-going $(VENV)/.installed-dev triton mediamtx releases
	$(MAKE) --no-print-directory $(VENV)/.installed-dev
	-$(BIN)/python -m tests.support.hub
	$(MAKE) --no-print-directory --jobs 2 --keep-going lint pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With these, glibc keeps the memory that is freed between graphs, and does not fault it in again.
pytest: export MALLOC_MMAP_THRESHOLD_ := 33554432
pytest: export MALLOC_TRIM_THRESHOLD_ := 536870912
pytest:
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

# make gpu-check ARGS="best.pt --data images". Both are optional. The report is reports/gpu-check.md.
gpu-check: $(VENV)/.installed-dev
	$(FIT_TENSORRT)
	$(BIN)/python benchmarks/gpu_check.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV_OPTIONS) $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(CONSTRAINTS) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile $(CONSTRAINTS) --editable '.[dev]'
	touch $@

# ModelOpt pins other versions of onnx and onnxruntime, so the benchmarks' peer lives apart.
peer:
	$(PYTHON) -m venv $(PEER)
	$(PEER)/bin/python -m pip install --quiet --requirement benchmarks/requirements-peer.txt

# A real Triton server. `make test` goes on where it cannot be installed, and the tests that need it skip.
triton: $(TRITON)/.installed

$(TRITON)/.installed: tests/support/requirements-triton.txt
	$(PYTHON) -m venv $(TRITON)
	$(TRITON)/bin/python -m pip install --quiet --no-compile --requirement $<
	touch $@

# A real RTSP server, from conda-forge. The tests that need it skip without it.
mediamtx: $(MEDIAMTX)/bin/mediamtx

$(MEDIAMTX)/bin/mediamtx:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(MEDIAMTX) --channel conda-forge mediamtx

# Earlier releases of Ultralytics, which the tests edit into forks. Those tests skip without them.
releases: $(addprefix $(RELEASES)/,8.0.227 8.1.47 8.2.103 8.3.253)

$(RELEASES)/%: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $@ ultralytics==$*
