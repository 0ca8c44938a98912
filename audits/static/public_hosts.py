"""Well-known hosts that keep what anyone sends, or serve what anyone has published.

No such list is complete. A ceiling's `shared` adds an organisation's own.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from tightbox.netpolicy.names import HostPattern, is_icann_suffix


@dataclass(frozen=True, slots=True)
class PublicHost:
    host: HostPattern
    kind: str
    keeps_writes: bool = False
    read_by: tuple[str, ...] = ()
    """The methods with which it serves anyone's content."""
    depth: int | None = None
    """How many leading segments of a path name one owner's content. None if no path does."""

    @property
    def keeps_reads(self) -> bool:
        """Whether it publishes even a GET."""
        return self.kind in (_BIN, _BOT)

    @property
    def is_anyones(self) -> bool:
        """Whether anyone can put a server of their own beneath it."""
        return self.kind in (_HOSTING, _SPELT, _SUFFIX)


HUB, REGISTRY = "a model or data hub", "a package or container registry"
MODULE_PROXY = "a module proxy, which fetches any repository on request"
_BIN, _BOT = "a request bin", "a chat service that takes messages by GET"
_HOSTING = "a hosting provider, where anyone can have a name"
_SPELT = "a service whose names lead to any address that they spell"
_FETCHER = "a service that fetches any repository on request"
_SUFFIX = "a whole top-level domain"
CODE, _STORAGE = "a code host", "a storage service"
_GET, _GET_OR_POST = ("GET",), ("GET", "POST")
# The names, by their `kind`, `keeps_writes`, `read_by` and `depth`.
_NAMES: dict[tuple[str, bool, tuple[str, ...], int | None], str] = {
    (CODE, True, _GET_OR_POST, 2): """
        github.com www.github.com ssh.github.com gitlab.com altssh.gitlab.com bitbucket.org
        altssh.bitbucket.org codeberg.org gitee.com gitea.com git.sr.ht dev.azure.com
        sourceforge.net git.launchpad.net salsa.debian.org ssh.dev.azure.com gitcode.com""",
    (HUB, True, _GET, 2): """
        huggingface.co www.huggingface.co hf.co hf-mirror.com modelscope.cn www.modelscope.cn
        kaggle.com www.kaggle.com""",
    (HUB, True, _GET, None): "datasets-server.huggingface.co",
    (HUB, True, (), None): """
        *.xethub.hf.co ollama.com registry.ollama.ai civitai.com zenodo.org figshare.com osf.io
        api.wandb.ai wandb.ai www.comet.com dagshub.com""",
    ("a forum, wiki or shared document", True, (), None): """
        *.wikipedia.org www.wikidata.org stackoverflow.com api.stackexchange.com reddit.com
        *.reddit.com news.ycombinator.com x.com api.x.com twitter.com api.twitter.com bsky.social
        mastodon.social graph.facebook.com api.linkedin.com dev.to api.medium.com telegra.ph
        api.telegra.ph hackmd.io api.hackmd.io api.notion.com api.airtable.com api.trello.com
        api.linear.app *.atlassian.net docs.googleapis.com sheets.googleapis.com
        www.googleapis.com graph.microsoft.com""",
    ("a mail or SMS service", True, (), None): """
        api.sendgrid.com api.mailgun.net api.resend.com api.postmarkapp.com api.twilio.com
        gmail.googleapis.com""",
    (CODE, True, _GET_OR_POST, 3): "api.github.com",
    (CODE, True, _GET, 4): "api.bitbucket.org",
    (CODE, True, (), None): "uploads.github.com",
    ("a raw-content host", False, _GET, 2): """
        raw.githubusercontent.com gist.githubusercontent.com media.githubusercontent.com
        codeload.github.com raw.github.com raw.githack.com rawcdn.githack.com""",
    ("a raw-content host", False, _GET, 3): """
        patch-diff.githubusercontent.com *.jsdelivr.net cdn.statically.io esm.sh esm.run
        nbviewer.org""",
    (_FETCHER, False, _GET, None): """
        gitclone.com ghproxy.com ghproxy.net gh-proxy.com uithub.com gitingest.com deepwiki.com""",
    ("a paste service", True, _GET, 2): """
        gist.github.com pastebin.com paste.ee dpaste.com dpaste.org hastebin.com paste.rs rentry.co
        termbin.com paste.debian.net privatebin.net pastes.io paste.mozilla.org bpa.st ix.io
        sprunge.us justpaste.it controlc.com jsonblob.com api.jsonbin.io api.npoint.io kvdb.io""",
    ("a file drop", True, _GET, 2): """
        transfer.sh file.io 0x0.st catbox.moe *.catbox.moe gofile.io *.gofile.io tmpfiles.org
        filebin.net temp.sh bashupload.com uguu.se pixeldrain.com
        wetransfer.com api.imgur.com""",
    (_BIN, True, (), None): """
        webhook.site *.webhook.site requestbin.com *.m.pipedream.net *.requestcatcher.com
        *.beeceptor.com postb.in www.postb.in ntfy.sh smee.io dweet.io hooks.zapier.com
        maker.ifttt.com *.oastify.com *.burpcollaborator.net *.interact.sh *.oast.fun *.oast.pro
        *.oast.live *.oast.site *.oast.online *.oast.me""",
    (_BOT, True, (), None): "api.telegram.org",
    ("a chat service", True, (), None): """
        slack.com *.slack.com discord.com discordapp.com chat.googleapis.com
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
    ("a hosted sandbox or browser, with a network of its own", False, _GET_OR_POST, None): """
        api.e2b.dev api.e2b.app api.modal.com app.daytona.io api.runloop.ai api.browserbase.com
        connect.browserbase.com *.browserless.io api.steel.dev api.hyperbrowser.ai
        api.scrapybara.com api.apify.com app.scrapingbee.com api.scraperapi.com""",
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
# Registries have many hosts, under several top-level domains, so each is known by its own name.
_REGISTRIES = re.compile(
    r"(^|\.)(pypi|npmjs|yarnpkg|crates|rubygems|nuget|packagist|jsr|anaconda|sonatype|ghcr|quay|gcr"
    r"|nvcr|ecr|azurecr|pkg|pkg\.github|registry\.gitlab|(hub|index|registry-1)\.docker)$|^docker$"
)
_MODULE_PROXIES = re.compile(r"(^|\.)(goproxy|gocenter|proxy\.golang|pkg\.go)$")
_REGISTRY_PROVIDERS = ("azurecr", "pkg", "jfrog")
# Wildcards over these are anyone's, as are those over the Public Suffix List's private entries.
_OPEN_DOMAINS = {
    _SPELT: """
        nip.io sslip.io xip.io nip.direct traefik.me backname.io 1u.ms rbndr.us localtest.me lvh.me
        vcap.me plex.direct bc.googleusercontent.com ip.linodeusercontent.com""",
    _HOSTING: """
        openai.azure.com cognitiveservices.azure.com services.ai.azure.com
        atlassian.net sharepoint.com zendesk.com substack.com medium.com tumblr.com
        modal.run loca.lt serveo.net lhr.life glitch.me gradio.live proxy.runpod.net""",
}


@lru_cache(maxsize=4096)
def public_hosts_within(hosts: HostPattern) -> tuple[PublicHost, ...]:
    """Those that a rule for these hosts may reach."""
    return tuple(dict.fromkeys(_within(hosts)))


def is_suffix(hosts: HostPattern) -> bool:
    """Whether it is a wildcard over a top-level domain, or over a suffix such as `co.uk`."""
    return hosts.wildcard and ("." not in hosts.name or is_icann_suffix(hosts.name))


def _within(hosts: HostPattern) -> Iterator[PublicHost]:
    if is_suffix(hosts):
        yield PublicHost(hosts, _SUFFIX, True, _GET)
    yield from (each for each in _PUBLIC_HOSTS if each.host.overlaps(hosts))
    yield from _registries(hosts)
    labels = hosts.name.split(".")
    # S3 has a name in every region, with the bucket before it or in the path.
    if labels[-2:] == ["amazonaws", "com"] and len(labels) > 3:
        service = [label == "s3" or label.startswith("s3-") for label in labels]
        if any(service):
            yield PublicHost(hosts, _STORAGE, True, ("GET",) * service[0], 1)
        if labels[1:3] == ["dkr", "ecr"]:
            yield PublicHost(hosts, REGISTRY, True)
    if not hosts.wildcard:
        return
    for kind, names in _OPEN_DOMAINS.items():
        for name in names.split():
            # An address can be spelt at any depth, but a customer's own subdomains are theirs.
            is_beneath = kind == _SPELT and hosts.name.endswith(f".{name}")
            if name == hosts.name or hosts.matches(name) or is_beneath:
                yield PublicHost(HostPattern(name, wildcard=True), kind, True, _GET)
    parent = hosts.name.partition(".")[2]
    for suffix in _private_suffixes():
        name = suffix.removeprefix("*.")
        if name == hosts.name or hosts.matches(name) or suffix == f"*.{parent}":
            yield PublicHost(HostPattern(name, wildcard=True), _HOSTING, True, ("GET",))


def _registries(hosts: HostPattern) -> Iterator[PublicHost]:
    name, _, top = hosts.name.rpartition(".")
    if not is_icann_suffix(top):
        return
    if _REGISTRIES.search(name):
        yield PublicHost(hosts, REGISTRY, True)
    if _MODULE_PROXIES.search(name) or (hosts.wildcard and name == "golang"):
        yield PublicHost(hosts, MODULE_PROXY, False, _GET, 2)
    if name == "jitpack":
        yield PublicHost(hosts, _FETCHER, False, _GET)
    if hosts.wildcard and name in _REGISTRY_PROVIDERS:
        yield PublicHost(hosts, _HOSTING, True, _GET)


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
