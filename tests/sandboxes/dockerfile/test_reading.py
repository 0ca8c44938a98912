"""What a Dockerfile and a .dockerignore mean, with nothing built."""

import pytest

from tightbox.netpolicy.task import Recipe
from tightbox.sandboxes.dockerfile.parse import BuildError, parse
from tightbox.sandboxes.dockerfile.patterns import Patterns
from tightbox.sandboxes.dockerfile.plan import Plan
from tightbox.sandboxes.dockerfile.words import expand
from tightbox.sandboxes.images.image import Settings, StoredImage


def plan(text, config=None, **recipe):
    image = StoredImage("", "", {"config": config}, (), Settings())
    return Plan(text, "Dockerfile", Recipe(**recipe), lambda _: image)


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("$A-${A}x$NONE$", "a.b.c-a.b.cx$"),
        ("${EMPTY:-d}|${EMPTY-d}|${NONE-d}|${NONE:-${A:-x}}", "d||d|a.b.c"),
        ("${EMPTY:+s}|${EMPTY+s}|${NONE+s}|${A:?}${EMPTY?}", "|s||a.b.c"),
        ("${A#*.}|${A##*.}|${A%.*}|${A%%.*}|${A#x}", "b.c|c|a.b|a|a.b.c"),
        ("${A/./-}|${A//./}|${A/?.b/$A}|${A/.}", "a-b.c|abc|a.b.c.c|ab.c"),
        (r"""'$A'"$A \" \n '"\$A\ """, "$Aa.b.c \" \\n '$A "),
        ('${NONE:-"a }"}', "a }"),
    ],
)
def test_words(word, expected):
    assert expand(word, {"A": "a.b.c", "EMPTY": ""}) == expected


def test_a_file_saved_on_windows_reads_the_same():
    text = "FROM a\n\nRUN one \\ \n# no\n\n\ttwo\nRUN <<-E cat\n\t# kept\n\tE\nUSER\tx\n"
    found = parse(text, "f")
    assert parse("\ufeff" + text.replace("\n", "\r\n"), "f") == found
    assert [(each.place, each.with_heredocs) for each in found[1:]] == [
        ("f:3", "one \ttwo"),
        ("f:7", "<<-E cat\n\t# kept\nE"),
        ("f:10", "x"),
    ]


@pytest.mark.parametrize("line", ["echo $((1 << 4))", "echo '<<E' \"a <<E\"", "cat <<<word"])
def test_not_every_pair_of_brackets_is_a_heredoc(line):
    assert [each.heredocs for each in parse(f"RUN {line}\nUSER E\n", "f")] == [(), ()]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("apt-get update", "APT-GET is not an instruction"),
        ("RUN --mount=type=secret,id=a true", "type=secret is not supported"),
        ("RUN --mount=type=ssh true", "type=ssh is not supported"),
        ("RUN --mount=type=cache true", "needs a target"),
        ("RUN --mount=type=cache,target=/a,odd=1 true", "no option 'odd'"),
        ("RUN --network=host true", "--network=host is not supported"),
        ("RUN --security=insecure true", "--security=insecure is not supported"),
        ("RUN --device=a true", "--device is not supported"),
        ("RUN <<EOF", "No line ends the heredoc EOF"),
        ("ADD https://example.com/a.git#main /a", "git repository"),
        ("ADD --checksum=sha256:0 https://example.com/a /a", "--checksum takes"),
        ("COPY https://example.com/a /a", "Use ADD"),
        ("COPY a", "a source and a destination"),
        ("COPY --chmod=999 a b", "is not a mode"),
        ("COPY --from=7 a b", "no stage 7"),
        ("COPY --from=own a b", "need each other"),
        ("ENV A=1 two", "not NAME=VALUE"),
        ('ENV A="1', 'closing " is missing'),
        ("ENV A=${B:1:2}", "no such form"),
        ("ENV A=${B:?needed}", "B: needed"),
        ("SHELL bash -c", "list in JSON"),
        ("EXPOSE http", "not a port"),
        ("HEALTHCHECK --interval=5 CMD true", "duration"),
        ("FROM --platform=linux/s390x a", "This host builds for"),
        ("FROM $UNSET", "name is empty"),
    ],
)
def test_the_rest_is_refused_by_line(line, words):
    with pytest.raises(BuildError, match=r"^Dockerfile:3: ") as refused:
        plan(f"FROM a AS own\nRUN true\n{line}\n")
    assert words in str(refused.value)


def test_another_frontend_is_refused():
    assert plan("# syntax=docker/dockerfile:1.7-labs\nFROM a").bases.keys() == {"a"}
    with pytest.raises(BuildError, match=r"Dockerfile:1: The syntax example\.com/own"):
        plan("# syntax=example.com/own\nFROM a")


def test_only_the_stages_that_the_target_needs_are_read():
    text = """ARG V=1
        FROM --platform=$BUILDPLATFORM a:$V AS x
        FROM unused
        RUN --mount=type=ssh true
        FROM b AS y
        COPY --from=X f f
        COPY --from=c f f
        FROM later"""
    assert plan(text, args=(("V", "3"),), target="y").bases.keys() == {"a:3", "b", "c"}


def test_a_bases_triggers_run_once_and_its_command_yields_to_an_entrypoint():
    stage = plan('FROM a\nENTRYPOINT ["e"]', {"OnBuild": ["RUN make"], "Cmd": ["c"]}).result
    assert [each.argv for each in stage.steps] == [("/bin/sh", "-c", "make")]
    assert stage.config["config"].keys() == {"Env", "Entrypoint"}


@pytest.mark.parametrize(
    ("text", "left_out", "kept"),
    [
        ("*.log", "a.log a.log/b", "d/a.log"),
        ("**/*.log\r\n", "a.log d/e/a.log", "a.logs"),
        ("**.log", "a.log d/a.log", "log"),
        ("\ufeff/d/\n# e", "d d/a", "e/d e dd"),
        ("d/**", "d/a d/e/a", "d"),
        ("*/t?mp\n[^a-c]x\n\\*", "d/temp dx *", "temp ax d/e/temp"),
        ("*\n!d\nd/e", "a d/e/f", "d d/a"),
        ("!a\na", "a", "b"),
        ("**/" * 40 + "b", "a/b", "a/" * 60 + "c"),
    ],
)
def test_ignored_files(text, left_out, kept):
    patterns = Patterns.read(text)
    assert list(filter(patterns.excludes, f"{left_out} {kept}".split())) == left_out.split()
