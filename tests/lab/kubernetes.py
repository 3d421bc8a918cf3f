"""A real Kubernetes API server from conda-forge, with no node."""

import contextlib
import json
import secrets
import shutil
import ssl
import subprocess
import time
import urllib.error
import urllib.request

from lab import cache

PACKAGES = ("kubernetes-server=1.34.3", "etcd=3.4.16")
_ADDRESS = "https://127.0.0.1:6443"


def programs():
    def fill(folder):
        root = folder / "conda"
        options = ["--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"]
        subprocess.run(
            ["micromamba", "create", *options, "-r", root, "-p", root / "env", *PACKAGES], check=True
        )
        for name in ("kube-apiserver", "etcd"):
            shutil.copy(root / "env/bin" / name, folder)
        shutil.rmtree(root)

    return cache.folder(PACKAGES[0].replace("=", "-"), fill)


@contextlib.contextmanager
def api_server(folder):
    """Needs the `netns` fixture. Yields `create(object)`, which returns the status, answer and warnings."""
    token, key, log = secrets.token_hex(), folder / "key", folder / "log"
    (folder / "tokens").write_text(f"{token},test,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    etcd = [programs() / "etcd", f"--data-dir={folder}/etcd"]
    server = [
        *(programs() / "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={folder}"),
        *("--bind-address=127.0.0.1", "--advertise-address=192.0.2.1", "--endpoint-reconciler-type=none"),
        *(f"--token-auth-file={folder}/tokens", "--disable-admission-plugins=ServiceAccount"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        "--service-account-issuer=test",
    ]

    def ask(path, body=None):
        trust = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=folder / "apiserver.crt")
        )
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        request = urllib.request.Request(_ADDRESS + path, body and json.dumps(body).encode(), headers)
        try:
            answer = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust).open(request)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.read().decode(), answer.headers.get_all("Warning", [])

    def create(manifest):
        group = "/api/v1" if manifest["apiVersion"] == "v1" else f"/apis/{manifest['apiVersion']}"
        place = f"/namespaces/{manifest['metadata']['namespace']}" if manifest["kind"] != "Namespace" else ""
        return ask(f"{group}{place}/{manifest['kind'].lower()}s?fieldValidation=Strict", manifest)

    with contextlib.ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        for command in (etcd, server):
            stack.callback(stack.enter_context(subprocess.Popen(command, stdout=output, stderr=output)).kill)
        deadline = time.monotonic() + 180
        while True:
            with contextlib.suppress(OSError):
                if ask("/readyz")[0] == 200:
                    break
            assert time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.3)
        yield create
