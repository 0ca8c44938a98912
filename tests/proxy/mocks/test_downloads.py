"""A thousand downloads from Node's and nginx's HTTP/2 servers replay byte for byte."""

import gzip
import hashlib
import random
import shlex
import socket
import subprocess

import brotli
import pytest

from tests.clients.needs import require
from tests.clients.programs import NGINX
from tests.lab.boxes import events, output
from tests.lab.callers import eventually
from tests.lab.trials import allowing
from tightbox.audits.lab.namespace import ALLOWED, require_lab

pytestmark = pytest.mark.heavy

PORTS = (8443, 8444)
FILES = 100
# Around the sizes of a frame, a TLS record and the windows.
EDGES = [0, 1, 16383, 16384, 16385, 65535, 65536, 262145, 2_097_153]
NODE = """
const fs = require("fs"), pem = fs.readFileSync("server.pem");
const options = {key: pem, cert: pem, maxSessionMemory: 99};
require("http2").createSecureServer(options).on("stream", (stream, head) => {
  const name = head[":path"].slice(1).split("?")[0], accepted = head["accept-encoding"] ?? "";
  const coding = [null, "gzip", "br"][name % 3], isPacked = coding && accepted.includes(coding);
  const body = fs.readFileSync(`files/${name}${isPacked ? "." + coding.slice(0, 2) : ""}`);
  const headers = isPacked ? {"content-encoding": coding} : {};
  if (name % 4) headers["content-length"] = body.length;
  stream.on("error", () => {}).on("wantTrailers", () => stream.sendTrailers({done: "1"}));
  stream.respond(headers, {waitForTrailers: name % 7 == 0});
  stream.write(body);
  setTimeout(() => stream.destroyed || stream.end(), name % 10 == 1 ? 100 : 0);
}).on("sessionError", () => {}).listen(8443, process.argv[1]);
"""
NGINX_CONF = """
daemon off; master_process off; user root; pid nginx.pid; events {}
http {
  access_log off; root files; gzip on; gzip_types *; gzip_min_length 3000; keepalive_requests 150;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; scgi_temp_path t;
  uwsgi_temp_path t; ssl_certificate server.pem; ssl_certificate_key server.pem;
  server { listen %s:8444 ssl; http2 on; location ~ [05]$ { gzip_static always; } }
}
"""
# Saves the bytes as they come, and resets each stream as soon as it has the stated length.
HASTY = """
const [origin, folder, count] = process.argv.slice(1), session = require("http2").connect(origin);
Promise.all(Array.from({length: count}, (_, name) => new Promise(done => {
  const stream = session.request({":path": `/${name}?node`, "accept-encoding": "gzip, br"});
  let parts = [], left;
  const save = () => done(require("fs").writeFileSync(`${folder}/${name}`, Buffer.concat(parts)));
  stream.on("response", head => left = head["content-length"]).on("end", save);
  stream.on("data", data => {
    parts.push(data);
    if ((left -= data.length) == 0) save(), stream.close(8);
  });
}))).then(() => process.exit());
"""
CURL = "curl -sSf -o 'FOLDER/#1' 'ORIGIN/[0-99]?FOLDER'"
CLIENTS = {
    "plain": CURL,
    "decoded": f"{CURL} --compressed -Z --parallel-max 20",
    "undecoded": f"{CURL} -H 'Accept-Encoding: gzip' -Z --parallel-max 20",
    "slow": f"{CURL} --compressed --limit-rate 20M",
    "node": f"node -e {shlex.quote(HASTY)} ORIGIN FOLDER {FILES}",
}


def write_files(folder):
    """Returns the digest of each."""
    folder.mkdir()
    chance, digests = random.Random(1), []
    for name in range(FILES):
        size = EDGES[name] if name < len(EDGES) else int(2 ** chance.uniform(1, 16))
        text = "".join(chance.choices("añ€ 𝄞\r\n", k=min(size, 9999))).encode()
        body = chance.randbytes(size) if name % 2 else (text * (size // 9999 + 1))[:size]
        (folder / f"{name}").write_bytes(body)
        (folder / f"{name}.gz").write_bytes(gzip.compress(body))
        (folder / f"{name}.br").write_bytes(brotli.compress(body, quality=1))
        digests.append(hashlib.sha256(body).hexdigest())
    return digests


def start_servers(network, folder):
    require("node", "nginx")
    require_lab()
    (folder / "server.pem").write_bytes(network.authority.issue("allowed.test"))
    (folder / "nginx.conf").write_text(NGINX_CONF % ALLOWED)
    nginx = [NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    for command in (["node", "-e", NODE, ALLOWED], nginx):
        server = network.running.enter_context(subprocess.Popen(command, cwd=folder))
        network.running.callback(server.kill)

    def is_listening(port):
        with socket.socket() as probe:
            return probe.connect_ex((ALLOWED, port)) == 0

    assert eventually(lambda: all(map(is_listening, PORTS)))


def download(box):
    """The digest of each saved file, by its path."""
    for port in PORTS:
        for name, command in CLIENTS.items():
            folder, origin = f"{name}-{port}", f"https://allowed.test:{port}"
            output(box, f"mkdir {folder} && cd {folder} && touch $(seq 0 {FILES - 1})")
            output(box, command.replace("FOLDER", folder).replace("ORIGIN", origin), timeout=60)
    return {
        path: digest for digest, path in map(str.split, output(box, "sha256sum */*").splitlines())
    }


def test_every_download_replays_byte_for_byte(boxes, network, tmp_path):
    served = write_files(tmp_path / "files")
    start_servers(network, tmp_path)
    task = allowing(f"{{host: allowed.test, ports: {list(PORTS)}}}")
    with boxes.new(task, record=tmp_path / "calls.har") as box:
        live = download(box)
    assert len(live) == 1000
    assert [live[f"decoded-8443/{name}"] for name in range(FILES)] == served
    assert [live[f"decoded-8444/{name}"] for name in range(FILES)] == served
    assert events(box, type="response", complete=False, status=200) == []
    network.running.close()
    with boxes.new(task, replay=tmp_path / "calls.har") as box:
        assert download(box) == live
    assert len(events(box, reason="replay", type="http")) == 1000
