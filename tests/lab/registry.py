"""Debian's docker-registry, with TLS and a login, and a stand-in that a test can make misbehave."""

import base64
import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.parse import parse_qs, urlsplit

import bcrypt
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, utils
from cryptography.hazmat.primitives.serialization import Encoding

from tests.clients.needs import debian_packages, require
from tests.lab import images
from tests.lab.callers import eventually
from tightbox.audits.lab.namespace import ALLOWED, require_lab

HOST = "allowed.test"
USER = "reader"


def write_login(folder, registry, password, **more):
    """As `docker login` does. Returns the folder, for DOCKER_CONFIG."""
    entry = {"auth": base64.b64encode(f"{USER}:{password}".encode()).decode()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"auths": {registry: entry}, **more}))
    return folder


class Registry:
    def __init__(self, folder, port, authority, login):
        self.folder, self.login, self.name = folder, login, f"{HOST}:{port}"
        self.password = os.urandom(12).hex()
        self._authority = authority

    def push(self, source, name, *options):
        """`source` is an `oci:` name. Returns the image's name in the registry."""
        require("skopeo")
        command = ["skopeo", "--insecure-policy", "--tmpdir", self.folder, "copy", "--quiet"]
        command += ["--dest-cert-dir", self.folder / "trust", *options]
        command += ["--dest-creds", f"{USER}:{self.password}"]
        env = {"PATH": os.defpath, "HOME": str(self.folder), "XDG_RUNTIME_DIR": str(self.folder)}
        subprocess.run([*command, source, f"docker://{self.name}/{name}"], env=env, check=True)
        return f"{self.name}/{name}"

    def blob_file(self, digest):
        return self.folder / f"data/docker/registry/v2/blobs/sha256/{digest[7:9]}/{digest[7:]}/data"

    def give_token(self, handler, seen):
        pair = base64.b64encode(f"{USER}:{self.password}".encode()).decode()
        if seen.headers.get("authorization") != f"Basic {pair}":
            return handler.reply(b"{}", 401)
        scopes = [each.split(":") for each in parse_qs(urlsplit(seen.path).query).get("scope", [])]
        access = [{"type": a, "name": b, "actions": c.split(",")} for a, b, c in scopes]
        claims = {"iss": "lab", "aud": "lab", "exp": int(time.time()) + 600, "access": access}
        certificate, key = self._authority.certify(HOST)
        chain = [base64.b64encode(certificate.public_bytes(Encoding.DER)).decode()]
        parts = ({"typ": "JWT", "alg": "ES256", "x5c": chain}, claims)
        signed = b".".join(_encoded(json.dumps(each).encode()) for each in parts)
        pair = utils.decode_dss_signature(key.sign(signed, ec.ECDSA(hashes.SHA256())))
        token = signed + b"." + _encoded(b"".join(each.to_bytes(32) for each in pair))
        return handler.reply(json.dumps({"token": token.decode()}).encode())


def _encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=")


@contextmanager
def running_registry(folder, network, login="basic", port=5000):
    """`login` is basic or token. Its certificate is from the lab's authority."""
    require_lab()
    registry = Registry(folder, port, network.authority, login)
    (folder / "trust").mkdir(parents=True)
    (ca := folder / "trust/ca.crt").write_text(network.authority.certificate_pem)
    (own := folder / "server.pem").write_bytes(network.authority.issue(HOST))
    hashed = bcrypt.hashpw(registry.password.encode(), bcrypt.gensalt(4)).decode()
    (folder / "users").write_text(f"{USER}:{hashed}\n")
    network.https.routes["/token"] = registry.give_token
    token = {"realm": f"https://{HOST}/token", "service": "lab", "issuer": "lab"}
    logins = {
        "basic": {"htpasswd": {"realm": "lab", "path": str(folder / "users")}},
        "token": {"token": token | {"rootcertbundle": str(ca)}},
    }
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": f"{ALLOWED}:{port}", "tls": {"certificate": str(own), "key": str(own)}},
        "auth": logins[login],
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    subprocess.run(["dpkg-deb", "-x", *debian_packages("docker-registry"), folder], check=True)
    command = [folder / "usr/bin/docker-registry", "serve", folder / "config.yml"]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env={}, stdout=log, stderr=log)
    try:
        assert eventually(lambda: _listens(port), 60), (folder / "log").read_text()
        yield registry
    finally:
        process.kill()
        process.wait()
        command[0].unlink()


def _listens(port):
    with suppress(OSError), socket.create_connection((ALLOWED, port)):
        return True
    return False


class StandIn:
    """Serves one layout as every repository. `before` may answer a request in its place."""

    def __init__(self, server, layout):
        self.server, self.layout = server, layout
        self.before = lambda handler, seen: False
        server.routes["/v2/"] = self._serve

    def asked_for(self, digest):
        return [each for each in self.server.seen if each.path.endswith(digest)]

    def _serve(self, handler, seen):
        if not self.before(handler, seen):
            self.answer(handler, seen)

    def answer(self, handler, seen):
        name = seen.path.rpartition("/")[2]
        for each in json.loads((self.layout / "index.json").read_text())["manifests"]:
            if name in each["annotations"].values():
                name = each["digest"]
        if not (path := images.blob_file(self.layout, name)).is_file():
            return handler.reply(b"", 404)
        data = path.read_bytes()
        if start := int(seen.headers.get("range", "bytes=0-")[6:-1]):
            part = f"bytes {start}-{len(data) - 1}/{len(data)}"
            return handler.reply(data[start:], 206, [("Content-Range", part)])
        return handler.reply(data)
