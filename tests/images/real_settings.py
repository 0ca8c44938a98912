"""An image's own list of authorities does not keep its programs from trusting the proxy."""

from tests.images.bases import base_tar, serve_packages
from tests.lab.images import PATH, folder, layer, write_layout
from tests.lab.trials import ALLOWING


def test_an_image_with_its_own_authorities_trusts_the_trial(network, me):
    serve_packages(network)
    names = "PIP_CERT", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"
    own = "/usr/share/ca-certificates/mozilla/ISRG_Root_X1.crt"
    image = write_layout(
        me.folder / "image",
        [base_tar("python").read_bytes(), layer({"app": folder(uid=33, gid=33)})],
        Env=[PATH, *(f"{name}={own}" for name in names)],
        User="www-data",
        WorkingDir="/app",
    )
    script = "pip download -q iniconfig && pwd && ls"
    outcome = me.run(f"sandbox: {{image: '{image}'}}{ALLOWING}", "bash", "-lc", script)
    assert outcome.stdout.startswith("/app\niniconfig-"), outcome.stderr


def test_setup_installs_as_root_in_an_image_with_another_user(network, caller):
    serve_packages(network)
    image = write_layout(caller.folder / "image", [base_tar().read_bytes()], User="www-data")
    steps = "[apt-get update, apt-get install -y tree, 'echo $HOME > /home/was']"
    setup = f"setup: {{user: root, allow: ['http://allowed.test'], run: {steps}}}"
    script = "id -un; cat /home/was; tree --version"
    outcome = caller.shell(f"sandbox: {{image: '{image}'}}\n{setup}", script)
    assert outcome.stdout.startswith("www-data\n/root\ntree v"), outcome.stderr
