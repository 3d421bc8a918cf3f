#!/bin/sh
# The check on a real GPU, from what pack.py packed. It needs root, no network, and a $PYTHON with PyTorch.
# Arguments go to pytest.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
if ! ls .gpu-check/wheels/otel_lens-*.whl >/dev/null 2>&1; then
	echo "Nothing is packed. Run \`make gpu-pack\` where there is a network, and bring .gpu-check/ along." >&2
	exit 2
fi
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" -m pip install -q --disable-pip-version-check --root-user-action=ignore --no-index --no-deps \
	--target "$site" .gpu-check/wheels/*.whl
PYTHONPATH=$site LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$PWD/.gpu-check/lib \
	LENS_TEST_REAL_GPU=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	"$python" -m pytest -p pytest_timeout -p no:cacheprovider -v -rsP --tb=short tests/real_gpu "$@"
