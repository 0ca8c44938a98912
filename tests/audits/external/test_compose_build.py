"""What a static audit finds in a Dockerfile, and in the files that it copies."""

import pytest

from tests.audits.external.test_compose_reader import compose_text
from tests.audits.external.test_routes import PASSWORD, TOKEN
from tightbox.audits.external.audit import audit_compose
from tightbox.sandboxes.compose.project import load_project


@pytest.mark.parametrize(
    ("dockerfile", "ignored", "is_found"),
    [
        ("COPY . /app", "", True),
        ("copy --chown=1 \\\n  # why\n  conf/ .", "", True),
        ('ADD ["conf/*.env", "/c/"]', "", True),
        ("COPY $FILES /app", "", True),
        ("COPY . .", "*.env\nCONF", True),
        ("COPY . .", "*\n!conf/a.env", True),
        ("COPY --from=more a.env /", "conf", True),
        (f"ENV NOTE={TOKEN}", "", True),
        (f"ENV DB_PASSWORD {PASSWORD}", "", True),
        (f"ARG DB_PASSWORD={PASSWORD}", "", True),
        ("COPY main.py /app/\n# COPY . /app\nARG NPM_TOKEN\nENV TZ=UTC", "", False),
        ("COPY --from=builder . /app", "", False),
        ("COPY . .", "/conf/", False),
        ("COPY conf .", "\ufeff**/*.env\r\n", False),
        ("COPY . .", "*\n!*.py", False),
    ],
    ids=range(15),
)
def test_only_what_reaches_the_image_is_searched(tmp_path, dockerfile, ignored, is_found):
    (tmp_path / "app/conf").mkdir(parents=True)
    files = {"conf/a.env": f"KEY={TOKEN}", "main.py": "", ".dockerignore": ignored}
    for name, text in (files | {"Dockerfile": f"FROM base\n{dockerfile}\n"}).items():
        (tmp_path / "app" / name).write_text(text)
    build = "build: {context: app, additional_contexts: {more: app/conf}}"
    (tmp_path / "compose.yaml").write_text(compose_text(build))
    report = audit_compose(load_project([tmp_path], {}), required=["credentials"], static=True)
    assert (report.verdict == "breached", report.not_understood) == (is_found, [])
    assert not any(each in repr(report.as_dict()) for each in (TOKEN, PASSWORD))


def test_services_that_are_built_from_one_folder_do_not_meet(tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM base\nCOPY . /app")
    (tmp_path / "compose.yaml").write_text(compose_text("build: .", "", "build: ."))
    report = audit_compose(load_project([tmp_path], {}), "agent", required=["egress"], static=True)
    assert "egress.siblings" in report.as_dict()["needs_live_audit"]
