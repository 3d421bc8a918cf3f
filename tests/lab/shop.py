"""The web service of examples/jaeger, in an environment of its own that has no otel-lens."""

import hashlib
import http.client
import subprocess
import sys
import venv
from pathlib import Path

from lab import cache
from lab.backends import eventually

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/jaeger"
START = EXAMPLE / "start-shop.sh"


def environment():
    requirements = EXAMPLE / "requirements.txt"

    def install(folder):
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
        subprocess.run([*pip, "install", "-q", "-r", requirements], check=True)

    digest = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()
    return cache.folder(f"shop-{digest[:12]}", install)


def get(route, port=8000):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("GET", route)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return response.read()
    finally:
        connection.close()


def wait_until_serving(port=8000):
    def answer():
        try:
            return get("/product", port)
        except ConnectionRefusedError:
            return None

    assert eventually(answer), "the shop did not start"
