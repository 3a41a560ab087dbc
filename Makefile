PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PROTOC_VENV := .venv-protoc
PROTOS := $(wildcard proto/pserver_proto/*.proto)

.PHONY: demo test test-extended test-gpu chaos bench bench-all lint stubs check-stubs

demo: $(VENV)/.demo
	$(BIN)/pserver run --shards 2 --trainers 2 examples/digits.py

test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist worksteal

test-extended: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable '.[lightning,transformers]'
	$(BIN)/pytest -m extended

# It installs nothing, and collects only files with GPU tests, since the others import more.
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/proto:$(CURDIR)/optimizers:$(PYTHONPATH)
test-gpu:
	PSERVER_TEST_GPU=1 $(PYTHON) -m pytest -m gpu tests/optimizers \
		$$(grep -rl --include='test_*.py' 'mark\.gpu' tests/trainer_client)
	$(PYTHON) -m benchmarks.kernels --device cuda
	$(PYTHON) -m benchmarks.steps --device cuda --no-peers --workloads big resnet50

chaos: $(VENV)/.dev
	$(BIN)/python -m tests.system.chaos

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.whole_step
	$(BIN)/python -m benchmarks.recommender
	$(BIN)/python -m benchmarks.steps

bench-all: bench
	for name in adapter backups checkpoints capped_link scaling recovery memory kernels tables executor; do \
		$(BIN)/python -m benchmarks.$$name || exit 1; done

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The newest numba and llvmlite have no wheels for Intel Macs.
$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --prefer-binary --editable '.[demo]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@

# Generated code must not be newer than the protobuf runtime, so the generator is old and pinned.
$(PROTOC_VENV)/.ready:
	$(PYTHON) -m venv $(PROTOC_VENV)
	$(PROTOC_VENV)/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	touch $@

PROTOC = $(PROTOC_VENV)/bin/python -W ignore -m grpc_tools.protoc -Iproto
generate = $(PROTOC) --python_out=$(1) --pyi_out=$(1) $(PROTOS) && \
	$(PROTOC) --grpc_python_out=$(1) proto/pserver_proto/service.proto

stubs: $(PROTOC_VENV)/.ready
	$(call generate,proto)

check-stubs: $(PROTOC_VENV)/.ready
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate,build/stubs)
	for stub in build/stubs/pserver_proto/*; do diff -q $$stub proto/pserver_proto || exit 1; done
