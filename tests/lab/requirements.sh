#!/bin/sh
# requirements.sh system|extended: fails, naming each thing that the tier needs and `make` cannot install.
missing=
lacks() { missing="$missing
  - $1"; }
has() { command -v "$1" >/dev/null; }

[ "$(id -u)" = 0 ] || lacks "root, to load the probes: use sudo. 'make lint unit' needs none."
[ -e /sys/kernel/btf/vmlinux ] || lacks "a kernel with BTF (CONFIG_DEBUG_INFO_BTF)."

if ! has apt-get; then
	for program in bindfs busybox crun file fio fish g++ gcc git ip mkfs.ext4 mpif90.mpich mpif90.openmpi \
		musl-gcc nft openssl ps qemu-system-x86_64 shellcheck sudo tmux unshare zsh; do
		has $program || lacks "the program $program"
	done
	for library in libbcc.so.0 libbpf.so.1 libfuse3.so.3 libopenblas.so.0; do
		ldconfig -p | grep -qF $library || lacks "the library $library"
	done
	/usr/bin/python3 -c 'import numpy' 2>/dev/null || lacks "NumPy for /usr/bin/python3"
fi

if [ "$1" = extended ]; then
	grep -qsx VERSION_CODENAME=bookworm /etc/os-release ||
		lacks "Debian 12, on whose libraries the guests' QEMU runs. 'make test' needs no Debian."
	go_minor=$(go version 2>/dev/null | sed -n 's/^go version go1\.\([0-9]*\).*/\1/p')
	[ "${go_minor:-0}" -ge 26 ] ||
		lacks "Go 1.26 or later on PATH, to build Jaeger and the Collector: https://go.dev/doc/install"
	has micromamba ||
		lacks "micromamba on PATH, to fetch NVIDIA's libraries and Kubernetes: https://mamba.readthedocs.io"
fi

if [ -n "$missing" ]; then
	echo "These tests need:$missing" >&2
	[ -z "${SUDO_USER:-}" ] || echo 'sudo resets PATH. To keep yours: sudo env "PATH=$PATH" make ...' >&2
	exit 1
fi
