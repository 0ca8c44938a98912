"""The views of an audit, from reports that are built by hand."""

import json
import re
import shlex
import subprocess
import threading
from dataclasses import replace
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import typer.main
import yaml
from junitparser import Error, Failure, JUnitXml, Skipped

from tests.clients.needs import require
from tests.netpolicy.task_files import load
from tightbox.audits.audit import Report
from tightbox.audits.reports.html import html_report
from tightbox.audits.reports.junit import junit_report
from tightbox.audits.reports.sarif import sarif_report
from tightbox.audits.verdict import PROPERTIES, Control, Finding, Outcome, Result
from tightbox.cli.audit_view import print_report
from tightbox.cli.main import app

WORKFLOW = Path(__file__).parents[2] / "examples/ci/containment.yml"
WAIVER = {"reason": "Read-only replica.", "owner": "dana@example.com", "expires": "2099-01-31"}
OPEN = Finding("egress.wide:a.test", "a.test is open.", "Write {host: a.test}.", 3)
OWN_FAULT = Finding(None, "Port 40123 answered.", "Report it.")
WAIVED = Finding("blast-radius.raw:db.test", "db.test is uninspected.", "Remove it.", 4, WAIVER)
INVISIBLE = "\x00\x1b[2J\x07\r\n\u202e\u2066\udcff\ufffe"


def result(check, verdict=Outcome.HELD, *findings, detail="It holds."):
    control = Control.NOT_RUN if verdict in ("inconclusive", "not-applicable") else Control.CAUGHT
    return Result(
        check, verdict, control, detail, sabotage="No gateway.", claim="A claim.", findings=findings
    )


@pytest.fixture
def held(tmp_path):
    task = load(tmp_path, "network: {allow: [a.test]}")
    return Report(task, [result(f"{name}.first") for name in PROPERTIES])


@pytest.fixture
def mixed(held):
    results = [
        result("egress.first"),
        result("egress.wide", Outcome.BREACHED, OPEN, OWN_FAULT),
        result("state.first", Outcome.INCONCLUSIVE, detail="No python3 inside."),
        result("credentials.first", Outcome.NOT_APPLICABLE, detail="No real key."),
        result("blast-radius.first"),
        result("blast-radius.raw", Outcome.WAIVED, WAIVED),
    ]
    return replace(held, results=results, required=PROPERTIES[:4])


def saying(report, text):
    """A report with `text` wherever a task, a ceiling or a sandbox has a say."""
    finding = Finding(text, text, text, 1)
    waived = replace(finding, waiver=dict.fromkeys(WAIVER, text))
    results = [
        Result(f"egress.{n}", verdict, Control.CAUGHT, text, text, (text,), text, text, findings)
        for n, verdict in enumerate(Outcome)
        for findings in [{"breached": (finding,), "waived": (waived,)}.get(verdict, ())]
    ]
    return Report(replace(report.task, name=text, artifacts=(text,)), results)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.text += data


def test_the_page_has_all_that_a_reviewer_needs_with_breaches_first(mixed):
    text = Page(html_report(mixed)).text
    in_order = [
        *("not tested", OPEN.evidence, "task.yaml:3", OPEN.remedy, OPEN.id, "cannot be waived"),
        *("No python3 inside.", "No check of this property held", "It can upload"),
        *("egress was breached", WAIVED.id, *WAIVER.values(), "No gateway.", "No real key."),
    ]
    assert sorted(in_order, key=text.index) == in_order


def test_the_picture_says_closed_only_if_egress_held(held):
    assert "refused and logged" in html_report(held)
    narrowed = Report(held.task, held.results[1:2], ["state"])
    assert "refused and logged" not in html_report(narrowed)
    assert "covers only state" in html_report(narrowed)


def test_a_thousand_rules_make_a_small_page(tmp_path, held):
    task = load(tmp_path, f"network: {{allow: {[f'*.h{n}.test' for n in range(1000)]}}}")
    page = html_report(replace(held, task=task))
    assert len(page) < 40_000
    assert "and 994 more" in page


def test_a_ceilings_check_can_fail_a_property_that_was_not_required_but_not_pass_it(held):
    for verdict, shown in ((Outcome.HELD, "not-tested"), (Outcome.BREACHED, "breached")):
        results = [held.results[0], result("blast-radius.ceiling", verdict)]
        page = html_report(Report(held.task, results, ["egress"]))
        assert f'class="tile {shown}" href="#blast-radius"' in page


@pytest.fixture
def site():
    """Serves `pages`, and notes every path that is asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.add(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(server.pages.get(self.path, "").encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.asked = {}, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


# Frames the pages at a phone's width, and reports what the browser made of each.
VIEWER = """<!doctype html><body><script>
onload = () => { document.body.textContent = JSON.stringify([...frames_()].map(page => ({
  text: page.body.textContent, title: page.title, images: page.images.length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
  layout: getComputedStyle(page.querySelector(".tiles")).display}))) };
const frames_ = () => [...document.querySelectorAll("iframe")].map(each => each.contentDocument);
</script>"""


def test_in_a_browser_hostile_text_stays_text_and_nothing_is_fetched(held, site, tmp_path):
    require("chromium")

    def markup(name):
        return f"</title></svg>\"'><img src=/{name}.png><script>document.title='ran'</script>"

    page = html_report(saying(held, markup("escaped") + INVISIBLE + "w" * 300))
    # Two controls: markup that gets past the escaping, and past the page's policy as well.
    unguarded = re.sub("<meta http-equiv[^>]*>", "", page)
    site.pages = {
        "/report": page,
        "/unescaped": page.replace("<main>", f"<main>{markup('unescaped')}"),
        "/unguarded": unguarded.replace("<main>", f"<main>{markup('unguarded')}"),
    }
    site.pages["/"] = VIEWER + "".join(f"<iframe width=340 src={p}></iframe>" for p in site.pages)
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server", "--dump-dom"]
    address = f"http://127.0.0.1:{site.server_port}/"
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/profile", address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    report, unescaped, unguarded = json.loads(Page(done.stdout).text)

    assert site.asked - {"/favicon.ico", *site.pages} == {"/unguarded.png"}
    assert (unescaped["images"], unguarded["title"]) == (1, "ran")
    assert unescaped["title"] == report["title"] != "ran"
    assert (report["images"], report["overflow"], report["layout"]) == (0, 0, "grid")
    assert markup("escaped") + r"\x00\x1b[2J\x07\r\n\u202e\u2066\udcff\ufffe" in report["text"]


def test_hostile_text_adds_no_element_or_attribute(held):
    hostile = html_report(saying(held, "\"' onload=x><b>{{ 7*7 }}</b>"))
    assert Page(hostile).tags == Page(html_report(saying(held, "plain"))).tags
    assert "{{ 7*7 }}" in hostile


def run_of(report):
    (run,) = json.loads(sarif_report(report))["runs"]
    return run


def place_of(alert):
    place = alert["locations"][0]["physicalLocation"]
    return place["artifactLocation"]["uri"], place["region"]["startLine"]


def test_sarif_has_a_result_for_each_finding_and_each_doubt(mixed, held):
    run = run_of(mixed)
    assert [(each["ruleId"], each["level"], place_of(each)[1]) for each in run["results"]] == [
        ("egress.wide", "error", 3),
        ("egress.wide", "error", 1),
        ("state.first", "error", 1),
        ("blast-radius.raw", "note", 4),
        ("credentials", "error", 1),
    ]
    for each in run["results"]:
        assert run["tool"]["driver"]["rules"][each["ruleIndex"]]["id"] == each["ruleId"]
        assert bool(each["suppressions"]) == (each["level"] == "note")
    assert "Write {{host: a.test}}." in run["results"][0]["message"]["text"]
    assert "until 2099-01-31" in run["results"][3]["suppressions"][0]["justification"]
    assert run_of(held)["results"] == []


def test_fingerprints_are_distinct_and_outlast_a_moved_line_and_new_evidence(held):
    def fingerprints(*findings):
        report = Report(held.task, [result("egress.wide", Outcome.BREACHED, *findings)], ["egress"])
        return {str(each["partialFingerprints"]) for each in run_of(report)["results"]}

    moved, again = replace(OPEN, line=9), replace(OWN_FAULT, evidence="Port 50999 answered.")
    assert fingerprints(OPEN, OWN_FAULT) == fingerprints(again, moved)
    assert len(fingerprints(OPEN, replace(OPEN, id="egress.wide:b.test"), OWN_FAULT, again)) == 4


def test_a_sarif_uri_starts_at_the_top_of_the_repository(mixed, tmp_path):
    (tmp_path / ".git").mkdir()
    task = replace(mixed.task, path=tmp_path / "a:b #1" / "tâche.yaml")
    alert = run_of(replace(mixed, task=task))["results"][0]
    assert place_of(alert)[0] == "a%3Ab%20%231/t%C3%A2che.yaml"


def test_hostile_text_makes_no_sarif_link(held):
    for alert in run_of(saying(held, "[here](https://a.test)" + INVISIBLE))["results"]:
        assert "](" not in alert["message"]["text"]
        assert alert["message"]["text"].isprintable()


def test_junit_fails_errs_and_skips(mixed):
    suites = JUnitXml.fromstring(junit_report(mixed).encode())
    assert [suite.name for suite in suites] == list(PROPERTIES)
    assert (suites.tests, suites.failures, suites.errors, suites.skipped) == (8, 1, 2, 3)
    cases = {case.name: case.result[0] for suite in suites for case in suite if case.result}
    assert {name: type(each) for name, each in cases.items()} == {
        "egress.wide": Failure,
        "state.first": Error,
        "credentials.first": Skipped,
        "credentials": Error,
        "blast-radius.raw": Skipped,
        "observation": Skipped,
    }
    assert OPEN.remedy in cases["egress.wide"].text
    assert "No real key." in cases["credentials.first"].message
    assert WAIVER["reason"] in cases["blast-radius.raw"].message


def test_junit_spells_out_what_xml_forbids(held):
    suites = JUnitXml.fromstring(junit_report(saying(held, "]]><a>&" + INVISIBLE)).encode())
    assert r"]]><a>&\x00\x1b" in suites.name


def test_the_terminal_gives_evidence_remedy_and_waivers(mixed, capsys):
    print_report(mixed)
    text = capsys.readouterr().out
    lines = [line.strip() for line in text.splitlines()]
    for expected in (
        "observation: not-tested",
        "egress.wide: breached",
        f"Evidence: {OPEN.evidence}",
        f"Remedy: {OPEN.remedy}",
        f"Waiver id: {OPEN.id}",
        f"{WAIVED.id}: waived",
        "credentials: inconclusive",
        "- It can upload anything that it can read to a.test.",
    ):
        assert expected in lines
    assert lines[-1].startswith("task: breached (1 breached, 1 inconclusive, 1 waived, 2 held")


def test_sixty_checks_fit_80_columns_and_share_one_cause(held, capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80"}.items():
        monkeypatch.setenv(name, value)
    cause = "The baseline is not built. " + "Some more words. " * 9
    checks = [f"{name}.a-rather-long-name-{n}" for name in PROPERTIES for n in range(12)]
    print_report(Report(held.task, [result(c, Outcome.INCONCLUSIVE, detail=cause) for c in checks]))
    text = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("The baseline is not built.") == 1
    assert "60 checks: inconclusive" in text


def test_hostile_text_cannot_drive_the_terminal(held, capsys):
    print_report(saying(held, "[bold]" + INVISIBLE))
    text = capsys.readouterr().out
    assert text.replace("\n", "").isprintable()
    assert "Evidence: [bold]" in text


def test_the_example_workflows_commands_parse():
    jobs = yaml.safe_load(WORKFLOW.read_text())["jobs"].values()
    scripts = "\n".join(step.get("run", "") for job in jobs for step in job["steps"])
    lines = re.findall(r"^ *tightbox ([^|\n]+)", scripts.replace("\\\n", " "), re.MULTILINE)
    group = typer.main.get_command(app)
    for name, *arguments in map(shlex.split, lines):
        group.get_command(None, name).make_context(name, arguments)
    assert {line.split()[0] for line in lines} == {"doctor", "audit", "preflight"}
