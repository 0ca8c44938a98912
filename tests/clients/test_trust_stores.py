"""Each store holds the trial's CA, and loses none of the public roots."""

import hashlib
import re
import ssl
import subprocess
import sys

import certifi

from tests.clients.needs import require
from tests.clients.servers import HOST
from tests.lab.trials import ALLOWING
from tightbox.netpolicy.pem import read_certificates
from tightbox.sandboxes.baseline.etc import add_client_settings
from tightbox.sandboxes.baseline.trust_stores import hashed_names, public_roots, redirect_own_stores

PUBLIC = set(ssl.create_default_context(cafile=certifi.where()).get_ca_certs(binary_form=True))


def test_the_public_roots_are_read_and_named_with_no_warning():
    source = """if True:
        from tightbox.sandboxes.baseline.trust_stores import hashed_names, public_roots
        print(len(hashed_names(public_roots())))
    """
    done = subprocess.run([sys.executable, "-Werror", "-c", source], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{len(PUBLIC)}\n", "")


def test_the_bundle_is_the_public_roots_and_one_more(trials):
    held = {each.der for each in read_certificates(trials.shell("", "cat $SSL_CERT_FILE").stdout)}
    assert held > PUBLIC
    assert len(held - PUBLIC) == 1


def test_hashed_names_are_the_ones_that_openssl_gives(tmp_path, lab_authority):
    require("openssl")
    named = hashed_names([*public_roots(), *read_certificates(lab_authority.certificate_pem)])
    for name, certificate in named.items():
        (tmp_path / f"{name}.pem").write_text(certificate.pem)
    subprocess.run(["openssl", "rehash", tmp_path], check=True)
    links = [path for path in tmp_path.iterdir() if path.is_symlink()]
    assert {link.name for link in links} == set(named)
    assert all(link.readlink().name.startswith(link.stem) for link in links)


def test_the_hashed_folder_holds_the_public_roots(trials):
    held = read_certificates(trials.shell("", "cat /etc/ssl/certs/*.[0-9]").stdout)
    assert {each.der for each in held} >= PUBLIC


def test_the_hashed_folder_alone_vouches_for_the_proxy(trials, network):
    source = f"""
        import ssl, urllib.request
        context = ssl.create_default_context(capath="/etc/ssl/certs")
        print(urllib.request.urlopen("https://{HOST}/", context=context).status)
    """
    assert trials.python(ALLOWING, source).stdout == "200\n"


def test_keytool_reads_the_same_certificates_from_the_java_store(trials):
    require("java")
    outcome = trials.shell("", "keytool -list -cacerts -storepass changeit; cat $SSL_CERT_FILE")
    listed = re.findall(r"\(SHA-256\): (\S+)", outcome.stdout)
    bundle = read_certificates(outcome.stdout)
    assert len(listed) > len(PUBLIC), outcome.stderr
    assert set(listed) == {hashlib.sha256(each.der).digest().hex(":").upper() for each in bundle}


def test_a_jdk_with_a_store_of_its_own_is_led_to_the_sandboxs(tmp_path):
    (security := tmp_path / "usr/lib/jvm/vendor-21/lib/security").mkdir(parents=True)
    redirect_own_stores(tmp_path)
    assert str((security / "jssecacerts").readlink()) == "/etc/ssl/certs/java/cacerts"


def test_trust_outlasts_update_ca_certificates(trials, network):
    require("curl", "ca-certificates")
    script = f"update-ca-certificates >&2 && curl -sS https://{HOST}/ && cat $SSL_CERT_FILE"
    outcome = trials.shell(ALLOWING, script)
    assert outcome.stdout.startswith(f"hello from {HOST}/\n"), outcome.stderr
    assert {each.der for each in read_certificates(outcome.stdout)} & PUBLIC


def test_java_gets_default_security_settings_only_where_it_has_none(tmp_path):
    host, base = tmp_path / "host", tmp_path / "base"
    edited, shipped = (f"etc/java-{number}-openjdk/security/java.security" for number in (17, 21))
    for path, text in ((host / edited, "edited"), (host / shipped, "-"), (base / shipped, "-")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    add_client_settings(host, base)
    assert (base / edited).read_text().startswith("security.provider.1=SUN\n")
    assert (base / shipped).read_text() == "-"


def test_a_default_is_never_written_through_a_link_to_the_host(tmp_path):
    host, base = tmp_path / "host", tmp_path / "base"
    (security := host / "etc/java-17-openjdk/security").mkdir(parents=True)
    (base / "etc").mkdir(parents=True)
    (base / "etc/java-17-openjdk").symlink_to(security.parent)
    add_client_settings(host, base)
    assert list(security.iterdir()) == []
