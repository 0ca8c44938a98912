"""A Debian image installs from apt and pip."""

from tests.images.bases import base_image, serve_packages


def test_setup_installs_packages_on_an_image(network, me):
    serve_packages(network)
    task = f"""
    sandbox: {{image: '{base_image("python")}'}}
    network: {{upstream: {{extra_ca: ca.pem}}}}
    setup:
      allow: [allowed.test]
      run: [apt-get update, apt-get install -y jq, pip install --no-compile pytest]
    """
    outcome = me.shell(task, "echo '[7]' | jq '.[0]' && pytest --version")
    assert outcome.stdout.startswith("7\npytest "), outcome.stderr
