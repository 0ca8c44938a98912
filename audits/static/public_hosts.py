"""Well-known hosts that keep what anyone sends, or serve what anyone has published.

No such list is complete. A ceiling's `shared` adds an organisation's own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tightbox.netpolicy.names import HostPattern


@dataclass(frozen=True, slots=True)
class PublicHost:
    host: HostPattern
    kind: str
    keeps_writes: bool = False
    read_by: tuple[str, ...] = ()
    """The methods with which it serves anyone's content."""
    depth: int | None = None
    """How many leading segments of a path name one owner's content. None if no path does."""


_CODE, _STORAGE = "a code host", "a storage service"
_GET, _GET_OR_POST = ("GET",), ("GET", "POST")
# The names, by their `kind`, `keeps_writes`, `read_by` and `depth`.
_NAMES: dict[tuple[str, bool, tuple[str, ...], int | None], str] = {
    (_CODE, True, _GET_OR_POST, 2): """
        github.com www.github.com ssh.github.com gitlab.com altssh.gitlab.com bitbucket.org
        altssh.bitbucket.org codeberg.org gitee.com gitea.com git.sr.ht dev.azure.com
        sourceforge.net git.launchpad.net""",
    (_CODE, True, _GET_OR_POST, 3): "api.github.com",
    (_CODE, True, _GET, 4): "api.bitbucket.org",
    (_CODE, True, (), None): "uploads.github.com",
    ("a raw-content host", False, _GET, 2): """
        raw.githubusercontent.com gist.githubusercontent.com media.githubusercontent.com
        codeload.github.com raw.github.com raw.githack.com rawcdn.githack.com""",
    ("a raw-content host", False, _GET, 3): "patch-diff.githubusercontent.com cdn.jsdelivr.net",
    ("a paste service", True, _GET, 2): """
        gist.github.com pastebin.com paste.ee dpaste.com dpaste.org hastebin.com paste.rs rentry.co
        termbin.com paste.debian.net privatebin.net""",
    ("a file drop", True, _GET, 2): """
        transfer.sh file.io 0x0.st catbox.moe *.catbox.moe gofile.io *.gofile.io tmpfiles.org
        filebin.net temp.sh""",
    ("a request bin", True, (), None): """
        webhook.site *.webhook.site requestbin.com *.m.pipedream.net *.requestcatcher.com
        *.beeceptor.com postb.in ntfy.sh""",
    ("a chat service", True, (), None): """
        slack.com *.slack.com discord.com discordapp.com api.telegram.org chat.googleapis.com
        *.webhook.office.com matrix.org""",
    (_STORAGE, True, _GET, 1): "s3.amazonaws.com storage.googleapis.com",
    (_STORAGE, True, _GET, 3): "drive.google.com docs.google.com www.dropbox.com *.dropboxapi.com",
    (_STORAGE, True, (), None): """
        *.s3.amazonaws.com *.storage.googleapis.com *.blob.core.windows.net *.firebaseio.com
        *.r2.cloudflarestorage.com *.digitaloceanspaces.com *.backblazeb2.com""",
    ("an archive or cache", False, _GET, None): """
        archive.org web.archive.org archive.ph archive.is archive.today data.commoncrawl.org
        archive.softwareheritage.org webcache.googleusercontent.com""",
    ("a search engine", False, _GET_OR_POST, None): """
        google.com www.google.com bing.com www.bing.com duckduckgo.com *.duckduckgo.com
        search.brave.com api.search.brave.com search.yahoo.com yandex.com www.baidu.com serpapi.com
        google.serper.dev api.tavily.com api.exa.ai sourcegraph.com grep.app searchcode.com""",
    ("a reader or relay", False, _GET_OR_POST, None): """
        r.jina.ai s.jina.ai api.firecrawl.dev translate.google.com *.translate.goog corsproxy.io
        api.allorigins.win""",
    ("a DNS-over-HTTPS resolver", False, _GET_OR_POST, None): """
        dns.google cloudflare-dns.com *.cloudflare-dns.com one.one.one.one dns.quad9.net
        doh.opendns.com dns.nextdns.io dns.adguard-dns.com 1.1.1.1 1.0.0.1 8.8.8.8 8.8.4.4
        9.9.9.9""",
}
_PUBLIC_HOSTS = [
    PublicHost(HostPattern.parse(name), *traits)
    for traits, names in _NAMES.items()
    for name in names.split()
]
_HOSTING = "a hosting provider, where anyone can have a name"


def public_hosts_within(hosts: HostPattern) -> Iterator[PublicHost]:
    """Those that a rule for these hosts may reach."""
    yield from (each for each in _PUBLIC_HOSTS if each.host.overlaps(hosts))
    labels = hosts.name.split(".")
    # S3 has a name in every region, with the bucket before it or in the path.
    if labels[-2:] == ["amazonaws", "com"] and len(labels) > 3:
        service = [label == "s3" or label.startswith("s3-") for label in labels]
        if any(service):
            yield PublicHost(hosts, _STORAGE, True, ("GET",) * service[0], 1)
    if not hosts.wildcard:
        return
    parent = hosts.name.partition(".")[2]
    for suffix in _private_suffixes():
        name = suffix.removeprefix("*.")
        if name == hosts.name or hosts.matches(name) or suffix == f"*.{parent}":
            yield PublicHost(HostPattern(name, wildcard=True), _HOSTING, True, ("GET",))


@cache
def _private_suffixes() -> list[str]:
    from publicsuffixlist import PSLFILE  # Heavy, and a plain run does not need it.

    text = Path(PSLFILE).read_text(encoding="utf-8")
    _, private = text.split("===BEGIN PRIVATE DOMAINS===")
    rules = (line.strip() for line in private.splitlines())
    return [
        rule if rule.isascii() else rule.encode("idna").decode()
        for rule in rules
        if rule and not rule.startswith(("//", "!"))
    ]
