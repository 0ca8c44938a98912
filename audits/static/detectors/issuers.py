"""Finds secrets by their shape: those of issuers that only an audit looks for, and signed tokens.

They rank below those of `find_secrets`, whose kinds stored waivers name.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from tightbox.audits.static.detectors.encoded import decode_base64
from tightbox.audits.static.detectors.values import is_placeholder, is_random
from tightbox.netpolicy.secret_patterns import Secret, find_secrets

SIGNED_TOKEN = "signed token"

# The kind, the literal texts with which it starts, and the pattern of the rest.
_SHAPES = (
    ("1Password token", "ops_eyJ", r"[\w+/=-]{200,2000}"),
    ("age key", "AGE-SECRET-KEY-1", r"[A-Z0-9]{58}"),
    ("Atlassian token", "ATATT3", r"[\w=-]{150,250}"),
    ("AWS Bedrock key", "ABSKQmVkcm9ja", r"[A-Za-z0-9+/=]{60,300}"),
    ("Buildkite token", "bkua_", r"[0-9a-f]{40}"),
    ("Databricks token", "dapi", r"[0-9a-f]{32}(?:-\d)?"),
    ("DigitalOcean token", "dop_v1_ doo_v1_ dor_v1_", r"[0-9a-f]{64}"),
    ("Discord webhook", "discord.com/api/webhooks/", r"\d{17,20}/[\w-]{60,80}"),
    ("Docker token", "dckr_pat_ dckr_oat_", r"[\w-]{27,40}"),
    ("Doppler token", "dp.pt. dp.st. dp.sa.", r"[\w.-]{40,80}"),
    ("Google OAuth secret", "GOCSPX-", r"[\w-]{28}"),
    ("Google OAuth token", "ya29.", r"[\w.-]{50,2000}"),
    ("Grafana token", "glsa_ glc_", r"[\w+/=]{32,400}"),
    ("Groq key", "gsk_", r"[A-Za-z0-9]{48,56}"),
    ("Hugging Face token", "api_org_", r"[A-Za-z]{34}"),
    ("LangSmith key", "lsv2_pt_ lsv2_sk_", r"[0-9a-f]{32}_[0-9a-f]{10}"),
    ("Linear key", "lin_api_", r"[A-Za-z0-9]{40}"),
    ("New Relic key", "NRAK-", r"[A-Z0-9]{27}"),
    ("Notion token", "ntn_", r"[A-Za-z0-9]{46}"),
    ("NVIDIA key", "nvapi-", r"[\w-]{60,70}"),
    ("OpenRouter key", "sk-or-v1-", r"[0-9a-f]{64}"),
    ("Perplexity key", "pplx-", r"[A-Za-z0-9]{48}"),
    ("Pinecone key", "pcsk_", r"\w{60,80}"),
    ("PlanetScale token", "pscale_tkn_ pscale_pw_", r"[\w-]{32,64}"),
    ("Postman key", "PMAK-", r"[0-9a-f]{24}-[0-9a-f]{34}"),
    ("Pulumi token", "pul-", r"[0-9a-f]{40}"),
    ("Replicate token", "r8_", r"[A-Za-z0-9]{37}"),
    ("RubyGems key", "rubygems_", r"[0-9a-f]{48}"),
    ("Sentry token", "sntrys_ sntryu_", r"[\w+/=]{60,400}"),
    ("Shopify token", "shpat_ shpca_ shppa_ shpss_", r"[0-9a-f]{32}"),
    ("Slack token", "xapp-1-", r"[\w-]{40,120}"),
    ("Supabase key", "sbp_ sb_secret_", r"[\w-]{31,40}"),
    ("Tailscale key", "tskey-", r"[\w-]{30,100}"),
    ("Terraform token", ".atlasv1.", r"[\w-]{60,70}"),
    ("Vault token", "hvs. hvb.", r"[\w-]{24,300}"),
    ("xAI key", "xai-", r"[A-Za-z0-9]{80}"),
    ("model API key", "sk-", r"(?:[a-z]{2,8}\d{0,2}-){1,2}[\w-]{40,200}|[A-Za-z0-9]{32,64}"),
    (SIGNED_TOKEN, "eyJ", r"[\w-]{10,2000}+\.eyJ[\w-]{4,8000}+\.[\w-]{40,1400}"),
)
_STARTS = [(kind, start, rest) for kind, starts, rest in _SHAPES for start in starts.split()]
ANCHORS = [re.escape(start).encode() for _, start, _ in _STARTS]

# How the commonest of `find_secrets` start, and the rest as far as it is sure to be theirs.
_IN_RECORDS = re.compile(
    rb"hf_[A-Za-z]{34}|(?:gh[opsur]|npm)_[A-Za-z0-9]{36}|github_pat_\w{82}|AKIA[A-Z2-7]{16}"
    rb"|AIza[\w-]{35}|glpat-[\w-]{20}|[rs]k_live_[A-Za-z0-9]{24}"
    rb"|(?:sk-ant-|sk-proj-|xox[bp]-|pypi-AgE)[\w-]{40,200}"
)
RECORD_ANCHOR = (
    rb"hf_|gh[opsur]_|npm_|github_pat_|AKIA|AIza|glpat-|k_live_|sk-(?:ant|proj)-|xox[bp]-|pypi-AgE"
)
_BINARY = re.compile(rb"[\0-\x08\x0e-\x1a]")
_INSIDE_A_WORD = re.compile(rb"(?<!\\)(?<!%[0-9A-F])[A-Za-z0-9]\Z")
# The claims of the tokens that RFC 7519, jwt.io, manuals and local emulators print.
_SAMPLE_CLAIMS = re.compile(rb'"(?:1234567890|John Doe|joe|supabase-demo)"|"(?:some|foo|hello)":')


def at_anchor(number: int, data: bytes, end: int) -> Iterator[Secret]:
    kind, opening, rest = _STARTS[number]
    start = end - len(opening)
    is_loose = len(opening) > 3 and not opening.isalpha() and _is_in_a_record(data, start)
    if not (is_loose or opening[0] == ".") and _INSIDE_A_WORD.search(
        data, max(start - 3, 0), start
    ):
        return
    if not (match := _compiled(rest, is_loose).match(data, end)):
        return
    body = match[0].decode()
    if kind == SIGNED_TOKEN:
        is_real = is_random(body.rpartition(".")[2]) and not is_sample_token(opening + body)
    else:
        is_real = is_random(body) and not is_placeholder(opening + body)
    if is_real:
        yield Secret(kind, start, opening + body)


def in_records(data: bytes, anchors: Iterable[int]) -> Iterator[Secret]:
    """In a database's row or a pickle, no mark parts a value from its neighbours."""
    for anchor in (each for each in anchors if _is_in_a_record(data, each)):
        match = _IN_RECORDS.search(data, max(anchor - 11, 0), anchor + 200)
        if match and match.start() < anchor and is_random(match[0][-20:].decode()):
            for each in find_secrets(match[0]):
                yield Secret(each.kind, match.start() + each.offset, each.value)


def _is_in_a_record(data: bytes, offset: int) -> bool:
    return bool(_BINARY.search(data, max(offset - 256, 0), offset))


def is_sample_token(value: str) -> bool:
    if not value.startswith("eyJ") or ".eyJ" not in value:
        return False
    return bool(_SAMPLE_CLAIMS.search(decode_base64(value.split(".")[1].encode())))


@cache
def _compiled(rest: str, is_loose: bool) -> re.Pattern[bytes]:
    return re.compile((rest if is_loose else rf"(?:{rest})(?![A-Za-z0-9])").encode())
