"""Harbor tasks, as the files that their authors would write."""

import textwrap
from dataclasses import dataclass, field
from pathlib import Path

# Nearly every published task states these, and leaves its network public.
LIMITS = "cpus = 1\nmemory_mb = 2048\nstorage_mb = 10240\n"


@dataclass
class HarborTask:
    dockerfile: str | None
    solution: str
    check: str
    """Shell text that succeeds if the task was solved."""
    environment: str = ""
    """Keys of that table in task.toml."""
    config: str = ""
    """The rest of task.toml, which comes first."""
    files: dict[str, str] = field(default_factory=dict)

    def write(self, folder: Path, **images):
        """`images` fill in $NAME wherever it stands."""
        files = {
            "task.toml": f"{textwrap.dedent(self.config)}\n[environment]\n{self.environment}",
            "instruction.md": "Do what the tests want.\n",
            "solution/solve.sh": script(self.solution),
            "tests/test.sh": verifier(self.check),
            **({"environment/Dockerfile": self.dockerfile} if self.dockerfile else {}),
            **self.files,
        }
        (folder / "environment").mkdir(parents=True)
        for name, text in files.items():
            for key, image in images.items():
                text = text.replace(f"${key}", image)
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"))
        return folder


def script(text):
    return f"#!/bin/sh\nset -ex\n{textwrap.dedent(text)}\n"


def verifier(check):
    return (
        f"#!/bin/sh\n(set -ex\n{textwrap.dedent(check)}\n)\n"
        "if [ $? = 0 ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
    )


TEN = {
    "apt-in-the-build": HarborTask(
        """
        FROM $PYTHON
        RUN apt-get update && apt-get install -y --no-install-recommends jq \\
            && rm -rf /var/lib/apt/lists/*
        WORKDIR /app
        COPY orders.json .
        """,
        "jq 'map(.price) | add' orders.json > total.txt",
        "test $(cat /app/total.txt) = 12",
        LIMITS,
        files={"environment/orders.json": '[{"price": 5}, {"price": 7}]'},
    ),
    "pip-in-the-build": HarborTask(
        """
        FROM $PYTHON
        ENV PIP_NO_COMPILE=0 PYTHONPATH=/app/src
        RUN pip install pytest
        COPY src /app/src
        WORKDIR /app
        """,
        "sed -i 's/a - b/a + b/' src/calculator.py",
        "pytest -q /tests/test_calculator.py --junit-xml=/logs/verifier/report.xml",
        LIMITS,
        files={
            "environment/src/calculator.py": "def add(a, b):\n    return a - b\n",
            "tests/test_calculator.py": "from calculator import add\n"
            "def test_add():\n    assert add(2, 3) == 5\n",
        },
    ),
    "a-server-for-the-tests": HarborTask(
        "FROM $PYTHON\nWORKDIR /srv/site\n",
        """
        echo welcome > index.html
        nohup python -m http.server 8080 &
        until bash -c ': < /dev/tcp/127.0.0.1/8080'; do sleep 0.1; done
        """,
        "python /tests/fetch.py | grep welcome",
        LIMITS,
        files={
            "tests/fetch.py": "from urllib.request import urlopen\n"
            "print(urlopen('http://localhost:8080').read())\n"
        },
    ),
    "a-verifier-that-installs": HarborTask(
        "FROM $PYTHON\nWORKDIR /app\n",
        "mkdir -p a/b/c",
        "apt-get update; apt-get install -y tree; tree -d /app | grep '└── c'",
        LIMITS + 'env = {LC_ALL = "C.UTF-8"}',
    ),
    "an-agent-who-is-not-root": HarborTask(
        """
        FROM $PYTHON
        RUN useradd -m -u 1234 dev && mkdir /app && chown dev /app
        WORKDIR /app
        """,
        'echo "$(whoami) $(id -u) $HOME" > me.txt',
        'test "$(cat me.txt)" = "dev 1234 /home/dev"; test "$(whoami) $HOME" = "root /root"',
        LIMITS,
        '[agent]\nuser = "dev"',
    ),
    "stages-and-a-user": HarborTask(
        """
        FROM $PYTHON AS maker
        ARG COUNT=3
        RUN python -c "print(*range($COUNT))" > /numbers
        FROM $PYTHON
        RUN useradd -m worker
        COPY --from=maker --chown=worker /numbers /home/worker/
        USER worker
        WORKDIR /home/worker
        """,
        "tr ' ' + < numbers > sum",
        'test "$(cat sum) $(whoami)" = "0+1+2 worker"',
    ),
    "an-entrypoint": HarborTask(
        """
        FROM $PYTHON
        COPY --chmod=755 start.sh /
        HEALTHCHECK --interval=5s CMD test -e /run/ready
        ENTRYPOINT ["/start.sh"]
        """,
        "cp /run/ready answer",
        'test "$(cat /answer)" = blue',
        LIMITS + 'env = {COLOUR = "blue"}\nhealthcheck = {command = "test -s /run/ready"}',
        files={
            "environment/start.sh": "#!/bin/sh\n"
            '(sleep 1; echo "$COLOUR" > /run/draft; mv /run/draft /run/ready) &\nexec "$@"\n'
        },
    ),
    "a-prebuilt-image": HarborTask(
        None,
        "sort words.txt > sorted.txt",
        'test "$(echo $(cat /data/sorted.txt))" = "apple pear"',
        'docker_image = "$REGISTRY"\nworkdir = "/data"\nnetwork_mode = "no-network"',
        files={"environment/words.txt": "pear\napple\n"},
    ),
    "a-separate-verifier": HarborTask(
        "FROM $PYTHON\nWORKDIR /app\n",
        "printf '#!/bin/sh\\necho 42\\n' > tool; chmod +x tool; touch /left-behind",
        "test ! -e /left-behind; test $(/app/tool) = 42",
        LIMITS,
        'artifacts = ["/app/tool"]\n[verifier]\nenvironment_mode = "separate"',
        files={"tests/Dockerfile": "FROM $PYTHON\nCOPY --chmod=755 test.sh /tests/\n"},
    ),
    "two-steps": HarborTask(
        "FROM $PYTHON\nWORKDIR /app\n",
        "",
        "false",
        LIMITS + 'network_mode = "allowlist"\nallowed_hosts = ["allowed.test"]',
        '[[steps]]\nname = "fetch"\n[[steps]]\nname = "count"',
        files={
            "steps/fetch/instruction.md": "Fetch the page.",
            "steps/fetch/solution/solve.sh": script(
                "python -c 'import urllib.request as r; "
                'r.urlretrieve("https://allowed.test/simple/pytest/", "page")\''
            ),
            "steps/fetch/tests/test.sh": verifier("grep pytest page"),
            "steps/count/instruction.md": "Count its links.",
            "steps/count/solution/solve.sh": script(
                "test ! -e /tests/test.sh; grep -c href page >n"
            ),
            "steps/count/tests/test.sh": verifier("test $(cat n) = 1"),
        },
    ),
}
