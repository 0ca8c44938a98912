"""Generates the files and variables that make a sandbox look like a freshly installed machine.

They include the settings without which a program would not start in a sandbox, or would raise false
alarms.
"""

import json
from pathlib import Path

from tightbox.sandboxes.baseline.accounts import account_files
from tightbox.sandboxes.baseline.trust_stores import JAVA_VARIABLES, TRUST_VARIABLES
from tightbox.sandboxes.spec import File
from tightbox.sandboxes.userns import Identity
from tightbox.system.layout import GATEWAY, HOSTNAME

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_NETWORK_FILES = {
    "/etc/hostname": f"{HOSTNAME}\n",
    "/etc/hosts": f"127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {HOSTNAME}\n",
    "/etc/resolv.conf": f"nameserver {GATEWAY}\n",
}

_APT = """\
// There may be no second user to download as.
APT::Sandbox::User "root";
"""

_GIT = """\
# With libcurl 7.88, a push over HTTP/2 can hang when its last part meets a closed window.
[http]
\tversion = HTTP/1.1
"""

# Debian's launcher reads this folder in order.
_CHROMIUM_FLAGS = """\
# Chromium's own sandbox needs namespaces, which cannot be made here.
export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox"
# No requests that a page did not ask for. Two services have no switch, so they are sent to a local
# port that Chromium refuses to use.
export CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-background-networking --disable-component-update
    --disable-features=AutofillServerCommunication
    --component-updater=url-source=https://localhost:9 --gaia-url=https://localhost:9"
"""

# Each of these stops requests that no page asked for, and that would be refused with an alarm.
_CHROMIUM_POLICY = {
    "BrowserNetworkTimeQueriesEnabled": False,
    "BrowserSignin": 0,
    "ComponentUpdatesEnabled": False,
    "DnsOverHttpsMode": "off",
    "MetricsReportingEnabled": False,
    "NetworkPredictionOptions": 2,
    "QuicAllowed": False,
    "SafeBrowsingProtectionLevel": 0,
    "SearchSuggestEnabled": False,
    "SpellcheckEnabled": False,
    "SyncDisabled": True,
    "TranslateEnabled": False,
}

_JAVA_PROVIDERS = """
    SUN SunRsaSign SunEC SunJSSE SunJCE SunJGSS SunSASL XMLDSig SunPCSC JdkLDAP JdkSASL SunPKCS11
"""
_WEAK_KEYS = "RSA keySize < 1024, DSA keySize < 1024, EC keySize < 224"


_JAVA_SECURITY = {
    **{
        f"security.provider.{rank}": name
        for rank, name in enumerate(_JAVA_PROVIDERS.split(), start=1)
    },
    "crypto.policy": "unlimited",
    "jdk.certpath.disabledAlgorithms": f"MD2, MD5, SHA1 jdkCA & usage TLSServer, {_WEAK_KEYS}",
    "jdk.jar.disabledAlgorithms": f"MD2, MD5, {_WEAK_KEYS}",
    "jdk.tls.disabledAlgorithms": (
        "SSLv3, TLSv1, TLSv1.1, DTLSv1.0, RC4, DES, 3DES_EDE_CBC, MD5withRSA, anon, NULL, ECDH, "
        "DH keySize < 1024, EC keySize < 224"
    ),
    "jdk.tls.keyLimits": "AES/GCM/NoPadding KeyUpdate 2^37",
    "jdk.xml.dsig.secureValidationPolicy": (
        "maxTransforms 5, maxReferences 30, disallowReferenceUriSchemes file http https, "
        "minKeySize RSA 1024, minKeySize DSA 1024, minKeySize EC 224, noDuplicateIds, "
        "noRetrievalMethodLoops"
    ),
    "keystore.type": "pkcs12",
    # Without this the JKS trust store would not load.
    "keystore.type.compat": "true",
    "login.configuration.provider": "sun.security.provider.ConfigFile",
    "networkaddress.cache.negative.ttl": "10",
    "policy.allowSystemProperty": "true",
    "policy.expandProperties": "true",
    "policy.provider": "sun.security.provider.PolicyFile",
    "policy.url.1": "file:${java.home}/conf/security/java.policy",
    "securerandom.source": "file:/dev/random",
    "securerandom.strongAlgorithms": "NativePRNGBlocking:SUN,DRBG:SUN",
    "security.overridePropertiesFile": "true",
    "ssl.KeyManagerFactory.algorithm": "SunX509",
    "ssl.TrustManagerFactory.algorithm": "PKIX",
}


def base_environment(identity: Identity) -> dict[str, str]:
    return {
        **identity.account.variables,
        "PATH": SYSTEM_PATH,
        "LANG": "C.UTF-8",
        **TRUST_VARIABLES,
        **JAVA_VARIABLES,
    }


def plain_files(identity: Identity, system: Path | None = None) -> list[File]:
    """The files that are alike in every trial. An operating system at `system` keeps its own."""
    texts = {
        **_NETWORK_FILES,
        # Without a domain, git cannot make up an author, and refuses to commit.
        "/etc/mailname": f"{HOSTNAME}.invalid\n",
        "/etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n",
        # Root may become any user with su. Nobody has a password.
        "/etc/pam.d/common-auth": "auth required pam_deny.so\n",
        "/etc/pam.d/common-password": "password required pam_deny.so\n",
        "/etc/pam.d/common-account": "account required pam_permit.so\n",
        "/etc/pam.d/common-session": "session required pam_permit.so\n",
        "/etc/pam.d/common-session-noninteractive": "session required pam_permit.so\n",
    }
    own = [File(path, text) for path, text in texts.items() if not system or path in _NETWORK_FILES]
    return [*account_files(identity, system), *own]


def network_files() -> list[File]:
    return [File(path, text) for path, text in _NETWORK_FILES.items()]


def _settings(host: Path) -> dict[str, str]:
    """Texts by relative path. Each applies only where the host gave no unedited default."""
    java_security = "".join(f"{name}={value}\n" for name, value in _JAVA_SECURITY.items())
    policy = json.dumps(_CHROMIUM_POLICY, indent=2) + "\n"
    roots = sorted(host.glob("usr/share/ca-certificates/mozilla/*.crt"))
    return {
        "etc/apt/apt.conf.d/10local": _APT,
        "etc/gitconfig": _GIT,
        # Without this list update-ca-certificates would drop the public roots.
        "etc/ca-certificates.conf": "".join(f"mozilla/{root.name}\n" for root in roots),
        "etc/chromium.d/unattended": _CHROMIUM_FLAGS,
        "etc/chromium/policies/managed/quiet.json": policy,
        # Java cannot start without this file, which administrators often edit.
        **{
            f"{folder.relative_to(host)}/java.security": java_security
            for folder in host.glob("etc/java-*/security")
        },
    }


def add_client_settings(host: Path, base: Path) -> None:
    """Write programs' settings beneath `base`, where it has no default yet."""
    for name, text in _settings(host).items():
        path = base / name
        if path.is_file() and not path.is_symlink():
            continue
        # A link copied from the host leads, from here, to one of the host's own files.
        if any((base / folder).is_symlink() for folder in Path(name).parents[:-1]):
            continue
        path.unlink(missing_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o644)
