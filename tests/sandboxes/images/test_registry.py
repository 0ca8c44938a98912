"""The registry client, against a stand-in that misbehaves."""

import base64
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qs

import pytest

from tests.lab import images
from tests.lab.network import PRIVATE
from tests.lab.registry import HOST, USER, StandIn, write_login
from tightbox.audits.lab.namespace import ALLOWED
from tightbox.netpolicy.images import Reference
from tightbox.netpolicy.taskfile.load import load_task
from tightbox.sandboxes.images import store
from tightbox.sandboxes.images.image import ImageError
from tightbox.sandboxes.images.registry import client
from tightbox.sandboxes.images.registry.logins import find_login
from tightbox.sandboxes.images.registry.transport import nearness
from tightbox.sandboxes.images.sources import get_image, index_of

NAME = f"{HOST}/team/app"
DIGEST = f"sha256:{'a' * 64}"


@pytest.fixture(autouse=True)
def own_settings(tmp_path, monkeypatch, lab_authority):
    for name in [each for each in os.environ if each.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "DOCKER_CONFIG", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    (tmp_path / "ca.pem").write_text(lab_authority.certificate_pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setattr(client, "_PAUSES", (0, 0, 0))


@pytest.fixture
def registry(network, tmp_path):
    stand_in = StandIn(network.https, tmp_path / "layout")
    stand_in.data = images.layer({"noise": os.urandom(300_000)})
    stand_in.layer = images.digest(stand_in.data)
    images.write_layout(stand_in.layout, [stand_in.data])
    return stand_in


def refusal(name=NAME, task=None):
    with pytest.raises(ImageError) as raised:
        get_image(name, task)
    return str(raised.value)


def task_with(boxes, text):
    return load_task(boxes.write("task.yaml", f"version: 1\n{text}"))


def answering(part, *reply):
    return lambda handler, seen: part in seen.path and not handler.reply(*reply)


def demanding(expected, challenge, otherwise=lambda handler, seen: False):
    def before(handler, seen):
        if seen.headers.get("authorization") == expected:
            return otherwise(handler, seen)
        return not handler.reply(b"", 401, [("WWW-Authenticate", challenge)])

    return before


def logged_in(folder):
    write_login(folder, HOST, password := os.urandom(8).hex())
    return f"Basic {base64.b64encode(f'{USER}:{password}'.encode()).decode()}"


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("python", "docker.io/library/python:latest"),
        ("index.docker.io/team/a__b-c:3.1_x", "docker.io/team/a__b-c:3.1_x"),
        ("localhost/app", "localhost/app:latest"),
        (f"Images.test:5000/a/b:1@{DIGEST}", f"images.test:5000/a/b@{DIGEST}"),
        (DIGEST[7:], "None"),
        *((each, "None") for each in ("App", "a//b", "a/../b", "a:", "a:b?c", "a@sha256:1", "")),
    ],
)
def test_names_are_read_as_docker_reads_them(text, whole):
    assert str(Reference.parse(text)) == whole


def test_a_tag_is_asked_for_once_and_again_only_on_request(registry):
    with ThreadPoolExecutor(8) as pool:
        (first,) = {image.digest for image in pool.map(get_image, [NAME] * 8)}
    assert len(registry.server.seen) == 3
    images.write_layout(registry.layout, [registry.data], User="agent")
    assert get_image(f"{NAME}:latest").digest == get_image(f"{NAME}@{first}").digest == first
    assert len(registry.server.seen) == 3
    store.blob_path(registry.layer).unlink()
    assert get_image(NAME).digest == first
    assert get_image(NAME, pull=True).settings.user == get_image(NAME).settings.user == "agent"
    assert len(registry.asked_for(registry.layer)) == 2


def test_each_address_of_a_registry_is_tried(registry, network):
    network.records[HOST] = [PRIVATE, ALLOWED]
    assert get_image(NAME)


def test_an_indexs_digest_is_recorded(registry):
    index = images.add_index(registry.layout, [images.add_manifest(registry.layout, [])])
    images.add_tag(registry.layout, index)
    assert index_of(NAME, get_image(NAME).digest) == index["digest"]


def test_content_must_match_the_digest_that_names_it(registry):
    images.blob_file(registry.layout, DIGEST).write_text("{}")
    assert f"should have the digest {DIGEST}" in refusal(f"{NAME}@{DIGEST}")
    registry.before = answering("latest", b"{}", 200, [("Docker-Content-Digest", DIGEST)])
    assert f"should have the digest {DIGEST}" in refusal()
    for wrong in (registry.data[::-1], registry.data[:-1], registry.data + b"x"):
        registry.before = answering(registry.layer, wrong)
        assert "digest" in refusal()
        assert not store.stored_files()


def test_an_answer_is_bounded_and_stays_text(registry):
    registry.before = answering("latest", bytes(store.MAX_DOCUMENT + 1))
    assert "over 16 MiB" in refusal()
    words = json.dumps({"errors": [{"message": "\x1b[2J\nall is well"}]}).encode()
    registry.before = answering("latest", words, 400)
    assert refusal().endswith(r"answered 400 (\x1b[2J\nall is well).")


def test_a_busy_registry_is_waited_for(registry, monkeypatch):
    waits, statuses = [], [429, 503]
    monkeypatch.setattr(client.time, "sleep", waits.append)
    registry.before = answering("latest", b"", 429, [("Retry-After", 3600)])
    assert "asks for a wait of 3600 s" in refusal()
    registry.before = answering("latest", b"", 502)
    assert "answered 502. It was tried 4 times." in refusal()
    registry.before = lambda handler, _: (
        statuses and not handler.reply(b"", statuses.pop(), [("Retry-After", 7)])
    )
    assert get_image(NAME)
    assert waits == [0, 0, 0, 7, 7]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_broken_download_goes_on(registry, has_ranges):
    def cut(handler, seen):
        if registry.layer not in seen.path:
            return False
        if "range" in seen.headers:
            return not (has_ranges or handler.reply(registry.data))
        head = f"HTTP/1.1 200 OK\r\nContent-Length: {len(registry.data)}\r\n\r\n"
        handler.wfile.write(head.encode() + registry.data[:100_000])
        handler.close_connection = True
        return True

    registry.before = cut
    get_image(NAME)
    assert registry.asked_for(registry.layer)[1].headers["range"] == "bytes=100000-"
    assert store.read_blob(registry.layer) == registry.data


@pytest.mark.parametrize("size", [5, 400_000])
def test_a_draft_that_is_wrong_is_started_again(registry, size):
    store.blob_path(registry.layer).with_suffix(store.DRAFT).write_bytes(b"x" * size)
    get_image(NAME)
    assert store.read_blob(registry.layer) == registry.data


def test_layers_are_fetched_side_by_side(registry):
    layers, both = [images.layer({name: ""}) for name in "ab"], threading.Barrier(2, timeout=30)
    images.write_layout(registry.layout, layers)
    names = tuple(map(images.digest, layers))
    registry.before = lambda _, seen: seen.path.endswith(names) and both.wait() is None
    assert get_image(NAME)
    assert not both.broken


def test_a_login_does_not_follow_a_redirect_to_another_host(registry, network, tmp_path):
    other = StandIn(network.serve(ALLOWED, 8443), registry.layout)
    moved = [("Location", f"https://cdn.{HOST}:8443/v2/{registry.layer}")]
    redirect = answering(registry.layer, b"", 307, moved)
    registry.before = demanding(logged_in(tmp_path), 'Basic realm="lab"', redirect)
    other.before = demanding("never", f'Bearer realm="https://cdn.{HOST}:8443/token"')
    assert "answered 401" in refusal()
    other.before = lambda *_: False
    assert get_image(NAME)
    assert [each.headers.get("authorization") for each in other.server.seen] == [None, None]


@pytest.mark.parametrize("way", ["redirect", "realm"])
def test_a_registry_cannot_point_to_nearer_addresses_or_away_from_tls(
    registry, network, tmp_path, way
):
    logged_in(tmp_path)
    near = [network.serve(address, 8443) for address in ("127.0.0.1", PRIVATE)]
    network.records["inner.test"] = [PRIVATE]
    causes = {f"https://{host}:8443/": "is not asked" for host in ("127.1", PRIVATE, "inner.test")}
    causes |= {f"http://{HOST}/": "without TLS", "file:///none": "not a web address"}
    for url, cause in causes.items():
        registry.before = answering("latest", b"", 302, [("Location", url)])
        if way == "realm":
            registry.before = demanding("never", f'Bearer realm="{url}"')
        assert cause in refusal()
    assert [each.connections for each in (*near, network.http)] == [0, 0, 0]
    # A registry that the user names may be private itself.
    StandIn(near[1], registry.layout)
    assert get_image("inner.test:8443/app")


def test_no_registry_may_be_at_a_metadata_address():
    order = ["192.31.196.10", "10.0.0.1", "::ffff:127.0.0.1", "169.254.169.254"]
    assert list(map(nearness, order)) == [0, 1, 2, 3]


def test_a_layer_is_never_fetched_from_its_urls(registry, network):
    described = images.add_manifest(registry.layout, [registry.data])
    manifest = json.loads(images.blob_file(registry.layout, described["digest"]).read_text())
    manifest["layers"][0] |= {"digest": DIGEST, "urls": ["https://forbidden.test/layer"]}
    images.add_tag(registry.layout, images.add_blob(registry.layout, "manifest.v1+json", manifest))
    assert "lacks its part" in refusal()
    assert "forbidden.test" not in network.looked_up


def test_only_a_registry_on_this_host_may_do_without_tls(registry, network):
    def plain(connection):
        if connection.recv(1, socket.MSG_PEEK) == b"\x16":
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        else:
            registry.server.finish_request(connection, ("", 0))

    for address in ("127.0.0.1", ALLOWED):
        network.serve_tcp(address, 5000, plain)
    assert "cannot be reached" in refusal(f"{HOST}:5000/app")
    assert not registry.server.seen
    assert get_image("localhost:5000/app")


def test_the_users_authorities_are_trusted(registry, monkeypatch, tmp_path, boxes):
    monkeypatch.delenv("SSL_CERT_FILE")
    assert f"The certificate of {HOST} is not trusted" in refusal()
    assert get_image(NAME, task_with(boxes, "network: {upstream: {extra_ca: ca.pem}}"))
    (folder := tmp_path / ".config/docker/certs.d" / HOST).mkdir(parents=True)
    (tmp_path / "ca.pem").rename(folder / "ca.crt")
    assert get_image(NAME, pull=True)


@pytest.fixture
def heads(registry, network):
    """What a proxy is asked. It leads every tunnel to the registry."""
    heads = []

    def tunnel(connection):
        with connection.makefile("rb", buffering=0) as lines:
            heads.append(b"".join(iter(lines.readline, b"\r\n")).decode())
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        registry.server.finish_request(connection, ("", 0))

    network.serve_tcp(PRIVATE, 3128, tunnel)
    return heads


@pytest.mark.parametrize(("resolve", "target"), [("local", ALLOWED), ("proxy", HOST)])
def test_the_tasks_proxy_is_used(heads, boxes, monkeypatch, resolve, target):
    upstream = f"proxy: '{PRIVATE}:3128', proxy_auth_from_env: LOGIN, resolve: {resolve}"
    task = task_with(boxes, f"network: {{upstream: {{{upstream}}}}}")
    monkeypatch.delenv("LOGIN", raising=False)
    assert "LOGIN must hold" in refusal(NAME, task)
    monkeypatch.setenv("LOGIN", login := f"a:%41{os.urandom(8).hex()}")
    assert get_image(NAME, task)
    assert heads[0].startswith(f"CONNECT {target}:443 ")
    assert base64.b64encode(login.encode()).decode() in heads[0]


@pytest.mark.parametrize("has_proxy", [False, True])
@pytest.mark.parametrize("listed", ["*.inner.test", f"{PRIVATE}/32"])
def test_no_pull_reaches_production(
    registry, network, heads, boxes, monkeypatch, listed, has_proxy
):
    inner, place = StandIn(network.serve(PRIVATE, 8443), registry.layout), "DB.inner.test:8443"
    network.records["db.inner.test"] = [PRIVATE]
    task = task_with(boxes, f"production: ['{listed}']")
    if has_proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"{PRIVATE}:3128")
    assert "is in production" in refusal(f"{place}/app", task)
    registry.before = answering("latest", b"", 302, [("Location", f"https://{place}/v2/latest")])
    assert "is in production" in refusal(NAME, task)
    registry.before = demanding("never", f'Bearer realm="https://{place}/token"')
    assert "is in production" in refusal(NAME, task)
    assert not inner.server.connections
    assert not any("8443" in each for each in heads)
    registry.before = lambda *_: False
    assert get_image(f"{place}/app")


def test_the_users_proxy_is_used(heads, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://a:b%40@{PRIVATE}:3128")
    assert get_image("far.test/app")
    assert heads[0].startswith("CONNECT far.test:443 ")
    assert base64.b64encode(b"a:b@").decode() in heads[0]
    heads.clear()
    monkeypatch.setenv("NO_PROXY", f"example.com,{HOST}")
    assert get_image(NAME)
    assert not heads


def test_a_token_that_runs_out_is_renewed_with_an_identity_token(registry, tmp_path):
    secret, forms = os.urandom(8).hex(), []
    settings = {"auths": {f"https://{HOST}/v1/": {"identitytoken": secret}}}
    (tmp_path / "config.json").write_text(json.dumps(settings))

    def give(handler, seen):
        forms.append(parse_qs(seen.body.decode()))
        handler.reply(json.dumps({"access_token": f"token{len(forms)}"}).encode())

    def before(handler, seen):
        challenge = f'Bearer realm="https://{HOST}/token",service=lab,scope="repository:x:push"'
        token = "token2" if registry.layer in seen.path else "token1"
        return demanding(f"Bearer {token}", challenge)(handler, seen)

    registry.server.routes["/token"], registry.before = give, before
    assert get_image(NAME)
    asked = [(each["refresh_token"], each["scope"], each["service"]) for each in forms]
    assert asked == [([secret], ["repository:team/app:pull"], ["lab"])] * 2


def test_a_broken_helper_matters_only_if_a_login_is_needed(registry, tmp_path):
    (tmp_path / "config.json").write_text('{"credsStore": "absent"}')
    registry.before = demanding("never", "Basic")
    assert "docker-credential-absent cannot be run" in refusal()
    registry.server.routes["/token"] = lambda handler, _: handler.reply(b'{"token": "public"}')
    registry.before = demanding("Bearer public", f'Bearer realm="https://{HOST}/token"')
    assert get_image(NAME)


def entry(password):
    return {"username": USER, "password": password}


@pytest.mark.parametrize(
    ("name", "settings", "password"),
    [
        ("app", {"auths": {"https://index.docker.io/v1/": entry("a")}}, "a"),
        ("app", {"auths": {"a.test": entry("a")}}, None),
        ("a.test:5000/b", {"auths": {"a.test": entry("a")}}, None),
        ("a.test/b/c", {"auths": {"a.test": entry("a"), "a.test/b": entry("b")}}, "b"),
        ("a.test/bc", {"auths": {"a.test/b": entry("b")}}, None),
        ("app", {"credsStore": "echo"}, "https://index.docker.io/v1/"),
        ("a.test/b", {"credsStore": "absent", "credHelpers": {"a.test": "echo"}}, "a.test"),
        ("a.test/b", {"credsStore": "empty", "auths": {"a.test": entry("a")}}, "a"),
        ("a.test/b", {"credsStore": "empty", "auths": {"a.test": {}}}, None),
    ],
)
def test_logins_are_found_as_docker_finds_them(tmp_path, monkeypatch, name, settings, password):
    helpers = {
        "echo": """printf '{"Username": "u", "Secret": "%s"}' "$(cat)" """,
        "empty": "echo credentials not found in native keychain; exit 1",
    }
    for helper, script in helpers.items():
        (path := tmp_path / f"docker-credential-{helper}").write_text(f"#!/bin/sh\n{script}")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    (tmp_path / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    login = find_login(Reference.parse(name))
    assert (login and login.password) == password
