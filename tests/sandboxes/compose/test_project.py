"""Reading a Compose project's effective configuration."""

import codecs
import textwrap

import pytest

from tightbox.netpolicy.errors import TaskError
from tightbox.sandboxes.compose.project import load_project

FILES = {
    ".env": """
        # Comments, quotes and earlier names.
        export MODE=none
        TAG="1.0"
        IMAGE=agent:${TAG}
        SHADOWED=file
    """,
    "base/common.yaml": """
        services:
          base:
            image: base
            cap_add: [NET_ADMIN]
            env_file: agent.env
            volumes: ["./data:/data:ro", "./old:/replaced"]
    """,
    "base/agent.env": "FROM_FILE=1\nOVERRIDDEN=file\n",
    "compose.yaml": """
        x-limits: &limits {mem_limit: 1g, privileged: true}
        services:
          agent:
            <<: *limits
            extends: {file: base/common.yaml, service: base}
            image: ${IMAGE}
            network_mode: ${MODE:-bridge}
            environment:
              - OVERRIDDEN=service
              - SHADOWED
              - PRICE=$$5 ${UNSET:-or} ${EMPTY-x}${EMPTY:-y}
            volumes: [./new:/replaced]
    """,
    "compose.override.yaml": """
        services:
          agent:
            privileged: false
            cap_add: [SYS_PTRACE]
            environment: {ADDED: "yes"}
    """,
}
CALLER = {"SHADOWED": "caller", "EMPTY": ""}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text).lstrip("\n"))


def agent(folder, text=None, environment=None, **more):
    write(folder, {"compose.yaml": text} if text else {})
    return load_project([folder], environment or {}, **more).services["agent"]


def test_each_value_keeps_the_place_where_it_was_written(tmp_path):
    write(tmp_path, FILES)
    service = agent(tmp_path, None, CALLER)
    values = (
        service["mem_limit"],
        *service["cap_add"].items(),
        service["environment"]["FROM_FILE"],
    )
    assert [each.place.removeprefix(f"{tmp_path}/") for each in values] == [
        "compose.yaml:1",
        "base/common.yaml:4",
        "compose.override.yaml:4",
        "base/agent.env:1",
    ]
    assert agent(tmp_path, with_override=False)["privileged"].flag()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A/${A}/$$A", "a/a/$A"),
        ("${B:-${C:-${A}}}}", "a}"),
        ("${A:+set}${B:+unset}${E+empty}${E:+no}", "setempty"),
        ("${A:?needed}${A:-${B:?unused}}", "aa"),
        ("5$ {x}", "5$ {x}"),
    ],
)
def test_interpolation(tmp_path, text, expected):
    service = agent(tmp_path, f"services: {{agent: {{image: '{text}'}}}}", {"A": "a", "E": ""})
    assert service["image"].text() == expected


def test_reset_override_and_include(tmp_path):
    write(
        tmp_path,
        {
            "parts/compose.yaml": "services: {db: {image: $DB, volumes: [./rows:/rows]}}",
            "parts/.env": "DB=postgres",
            "compose.yaml": """
                include: [parts/compose.yaml]
                services:
                  agent: {image: a, network_mode: none, cap_add: [A], environment: {X: 1, Y: 2}}
                  gone: {image: b}
            """,
            "compose.override.yml": """
                services:
                  agent:
                    network_mode: !reset null
                    cap_add: !override [B]
                    environment: {X: !reset null}
                  gone: !reset null
            """,
        },
    )
    services = load_project([tmp_path], {}).services
    assert services["agent"].plain() == {"image": "a", "cap_add": ["B"], "environment": {"Y": "2"}}
    assert list(services) == ["db", "agent"]
    assert services["db"]["image"].text() == "postgres"
    assert services["db"]["volumes"]["/rows"]["source"].text() == str(tmp_path / "parts/rows")


PLAIN = "services: {agent: {image: a, pid: host, command: [old]}}"
PRIVILEGED = "services: {agent: {privileged: true}}"


@pytest.mark.parametrize(
    ("files", "key", "expected"),
    [
        ({"docker-compose.override.yml": PRIVILEGED}, "privileged", "true"),
        (
            {".env": "COMPOSE_FILE=compose.yaml:dev.yaml", "dev.yaml": PRIVILEGED},
            "privileged",
            "true",
        ),
        ({"compose.override.yaml": "services: {agent: {pid: }}"}, "pid", "host"),
        ({"compose.override.yaml": "services: {agent: {command: [new]}}"}, "command", ["new"]),
        (
            {
                ".env": "P: true",
                "compose.yaml": "include: [part/a.yaml]",
                "part/a.yaml": "services: {agent: {image: a, privileged: '${P:-false}'}}",
            },
            "privileged",
            "true",
        ),
        (
            {
                "compose.yaml": "services: {agent: {image: a, env_file: "
                "[a, {path: b, format: raw}]}}",
                "a": 'A="\\${x y}"',
                "b": 'B="$x"',
            },
            "environment",
            {"A": "${x y}", "B": '"$x"'},
        ),
        (
            {
                "compose.yaml": "x-a: &a 1\nservices:\t# c\n  agent: {image: &a b, command: "
                "[*a, a?b]}"
            },
            "command",
            ["b", "a?b"],
        ),
    ],
)
def test_what_compose_also_reads(tmp_path, files, key, expected):
    write(tmp_path, {"compose.yaml": PLAIN} | files)
    assert agent(tmp_path)[key].plain() == expected


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_files_as_editors_save_them(tmp_path, saved):
    write(tmp_path, FILES)
    clean = agent(tmp_path, None, CALLER)
    for name in FILES:
        (tmp_path / name).write_bytes(saved((tmp_path / name).read_text()))
    assert agent(tmp_path, None, CALLER) == clean


@pytest.mark.parametrize(("name", "line"), [("compose.yaml", "x-a: Jürgen"), (".env", "A=Jürgen")])
def test_a_legacy_encoding_is_refused_except_in_a_comment(tmp_path, name, line):
    write(tmp_path, FILES)
    clean, text = agent(tmp_path, None, CALLER), (tmp_path / name).read_text()
    (tmp_path / name).write_text(f"{text}\n# {line}\n", encoding="cp1252")
    assert agent(tmp_path, None, CALLER) == clean
    (tmp_path / name).write_text(f"{line}\n{text}", encoding="cp1252")
    with pytest.raises(TaskError, match=f"{name}:1: This line is not valid Unicode"):
        agent(tmp_path, None, CALLER)


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("services:\n  agent:\n\timage: a", "compose.yaml:3: This line is indented with a tab"),
        (
            "services:\n  agent:\n    image:\u00a0a\n    user: b",
            "yaml:3: This line has a non-breaking",
        ),
        ("# nothing", "has no services"),
        ("- a", 'must be "key: value" pairs'),
        ("agent:\n  image: a", "compose.yaml:1: agent is not a key of a Compose file"),
        (
            "services:\n  agent:\n    privilegd: true",
            'yaml:3: privilegd is not a key of a service. Did you mean "privileged"?',
        ),
        (
            "services:\n  agent:\n    image: a\n    image: b",
            "yaml:4: image is repeated from line 3",
        ),
        ("services: {agent: {user: a}}", "neither an image nor a build"),
        (
            "services: {agent: {image: '${TAG:?Pick one}'}}",
            "The variable TAG must be set. Pick one",
        ),
        ("services: {agent: {image: '${TAG'}}", "broken ${...}"),
        (
            "services: {agent: {image: !!python/object:os.system a, networks: [n]}}",
            "network n is not declared",
        ),
        ("services: {agent: {image: a, volumes: ['v:/v']}}", "volume v is not declared"),
        ("services: {agent: {image: a, env_file: no.env}}", "no.env does not exist"),
        (
            "services: {agent: {image: a, volumes: ['${LOGS}:${INNER}']}}",
            "not set, and were read as empty: LOGS, INNER.",
        ),
        ("services: {agent: {image: a, privileged: $P}}", "read as empty: P."),
        ("services: {agent: {image: a, user: 1000}}", "Write text in quotes"),
        ("services: {agent: {environment: A_TOKEN=b}}", "environment has the wrong form. Write"),
        ("services: {agent: {extends: agent}}", "extends leads back to itself"),
        ("services: {agent: {extends: other}}", "no service other to extend"),
        ("include: [compose.yaml]", "compose.yaml:1: "),
        ("include: ['oci://example.com/a']", "not a file here"),
        ("services: {agent: {image: a, network_mode: 'service:agent'}}", "leads to no namespace"),
        ("services: &a {agent: *a}", "no finished anchor"),
        (BOMB, "too large or too deep"),
        ("[" * 500, "nested too deeply"),
        ("#" * 2_000_000, "over 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_an_invalid_file_gives_one_message(tmp_path, text, message):
    with pytest.raises(TaskError) as caught:
        agent(tmp_path, text)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_variables_cannot_grow_without_bound(tmp_path):
    doubling = "".join(f"V{n}=$V{n - 1}$V{n - 1}\n" for n in range(1, 60))
    write(tmp_path, {".env": f"V0=x\n{doubling}"})
    with pytest.raises(TaskError, match="over 1 MiB once its variables are filled in"):
        agent(tmp_path, PLAIN)


@pytest.mark.parametrize(
    ("more", "named", "read", "is_in_doubt"),
    [
        ({".env": "COMPOSE_FILE=prod.yaml"}, ".", "prod.yaml", False),
        ({".env": "COMPOSE_FILE=prod.yaml"}, "compose.yaml", "prod.yaml", True),
        (
            {".env": "COMPOSE_FILE=prod.yaml:compose.yaml"},
            "prod.yaml",
            "prod.yaml compose.yaml",
            False,
        ),
        ({".env": "COMPOSE_FILE=gone.yaml"}, "prod.yaml", "prod.yaml", False),
        ({"docker-compose.yml": PLAIN}, "docker-compose.yml", "docker-compose.yml", True),
        ({"docker-compose.yml": PLAIN}, "compose.yaml", "compose.yaml", False),
    ],
)
def test_a_named_file_that_compose_would_pass_over(tmp_path, more, named, read, is_in_doubt):
    write(tmp_path, {"compose.yaml": PLAIN, "prod.yaml": PLAIN} | more)
    project = load_project([tmp_path / named], {})
    assert ([each.name for each in project.files], bool(project.doubt)) == (
        read.split(),
        is_in_doubt,
    )
    if named != ".":
        alone = load_project([tmp_path / named], {}, with_override=False)
        assert (alone.files, alone.doubt) == ((tmp_path / named,), None)
