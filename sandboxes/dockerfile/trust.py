"""Has a RUN's programs trust the trial's CA, and keeps that out of the step's layer.

The stores lie in a folder of their own, which variables name. So a step that installs, updates or
copies the image's own stores never meets the CA.
"""

from collections.abc import Mapping

from tightbox.sandboxes.baseline.trust_stores import (
    BUNDLE,
    JAVA_KEYSTORE,
    TRUST_VARIABLES,
    trial_stores,
)
from tightbox.sandboxes.dockerfile.scrub import JAVA_OPTION, USUAL_FOLDER
from tightbox.sandboxes.native.step_mounts import OWN_FOLDER
from tightbox.sandboxes.spec import File

SYSTEM_BUNDLES = (
    BUNDLE,
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
)

# In a trial, these programs find the CA in the system's own bundle.
_MORE = dict.fromkeys(
    ("PIP_CERT", "CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY", "HEX_CACERTS_PATH"), BUNDLE
)
_STORES = {
    name: path for name, path in (TRUST_VARIABLES | _MORE).items() if path.startswith(USUAL_FOLDER)
}
_APT, _WGET = f"{OWN_FOLDER}/apt.conf", f"{OWN_FOLDER}/wgetrc"


def _own(path: str) -> str:
    return path.replace(USUAL_FOLDER, OWN_FOLDER)


def step_variables(
    own: Mapping[str, str], *, has_network: bool, is_sole_user: bool
) -> dict[str, str]:
    """The image's `own` win. See `named_bundles`."""
    added = {"APT_CONFIG": _APT} if has_network or is_sole_user else {}
    if not has_network:
        return added | dict(own)
    added |= {name: _own(path) for name, path in _STORES.items()} | {"SYSTEM_WGETRC": _WGET}
    java = " ".join(filter(None, [own.get("JAVA_TOOL_OPTIONS"), JAVA_OPTION]))
    return added | dict(own) | {"JAVA_TOOL_OPTIONS": java}


def named_bundles(own: Mapping[str, str]) -> list[str]:
    """Those that the image's own variables name, and to which the CA must be added."""
    return [own[name] for name in _STORES if own.get(name, "").startswith("/")]


def step_files(authority_pem: str, wgetrc: bytes, *, is_sole_user: bool) -> list[File]:
    wanted = {*_STORES.values(), JAVA_KEYSTORE}
    stores = [each for each in trial_stores("", authority_pem) if each.path in wanted]
    apt = f'Acquire::https::CAInfo "{_own(BUNDLE)}";\n'
    return [
        *(File(_own(each.path), each.content) for each in stores),
        File(_APT, apt + 'APT::Sandbox::User "root";\n' * is_sole_user),
        File(_WGET, wgetrc + f"\nca_certificate = {_own(BUNDLE)}\n".encode()),
    ]
