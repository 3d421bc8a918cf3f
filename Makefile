# Each target installs what it needs. The probes need root.
PYTHON ?= python3
BIN := .venv/bin
# Without bytecode, each start of the agent compiles it again, which takes a guest a minute.
export PYTHONDONTWRITEBYTECODE :=

DEMO_PACKAGES := libbpf1
TEST_PACKAGES := $(DEMO_PACKAGES) bindfs busybox-static chromium chromium-driver crun dmsetup e2fsprogs file \
	fio fish fonts-noto-cjk fuse3 g++ gcc gfortran iproute2 kmod libbpfcc libmpich-dev libopenblas0-pthread \
	libopenmpi-dev mpich musl-tools nfs-kernel-server nftables openmpi-bin openssl procps prometheus python3-numpy \
	qemu-system-x86 shellcheck slurm-client slurmctld slurmd sudo systemd tmux udev util-linux zsh

# Installs whichever of the named Debian packages are missing. Other distributions are left alone.
apt-install = if command -v dpkg >/dev/null && ! dpkg -s $(1) >/dev/null 2>&1; then apt-get update -qq && \
	DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(1) >/dev/null; fi

C_SOURCES := $(shell find src -name '*.[ch]')

.PHONY: demo test lint bench scoreboard soak docs tools gpu-pack gpu-check

demo: .venv/.product
	@$(call apt-install,$(DEMO_PACKAGES))
	@$(BIN)/otel-lens demo

test: lint
	$(BIN)/python tests/lab/prepare.py
	$(BIN)/pytest

lint: tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# This and the next two want a quiet machine.
bench: tools
	@$(call apt-install,bpftrace libbpf-tools)
	$(BIN)/python benchmarks/bench.py

# ONLY names kinds or cases; ONLY=--guest runs those that need a guest.
scoreboard: tools
	@$(call apt-install,nginx-light postgresql redis-server redis-tools wrk)
	$(BIN)/python tests/scoreboard $(ONLY)

SOAK_MINUTES ?= 60
soak: tools
	$(BIN)/python tests/safety/soak.py $(SOAK_MINUTES)

# The check on a real GPU. Only packing needs a network; GPU_PYTHON is the version that will run the check.
GPU_PYTHON ?= 3.12
gpu-pack: | $(BIN)/pip
	@$(call apt-install,$(DEMO_PACKAGES))
	$(BIN)/python tests/real_gpu/pack.py $(GPU_PYTHON)

gpu-check:
	PYTHON=$(PYTHON) tests/real_gpu/check.sh

# Rewrites the generated pages.
docs: .venv/.tools
	$(BIN)/python docs/generate.py

tools: .venv/.tools
	@$(call apt-install,$(TEST_PACKAGES))

$(BIN)/pip:
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || { $(call apt-install,python3-venv); }
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml hatch_build.py $(C_SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.tools: pyproject.toml hatch_build.py $(C_SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -e '.[test]'
	@touch $@ .venv/.product
