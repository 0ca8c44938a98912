"""Makes a Compose project from a seed: its files, its caller's variables, and how it is named."""

import random
from dataclasses import dataclass, field

FLAGS = "true | false | True | 'yes' | off | ${ON:-true} | ${OFF-false}"
PAIRS = (
    "[A=1, B] | {A: , C: 3.10} | {B: True, D: 010, E: 1_0, F: 0x1F, G: 1e7, H: 2.50} "
    "| [CALLER, C=] | ['A=x=y', 'A=z'] | {A: '$V1', CALLER: } | [V1, V2, 'D=${V3}'] | {} | []"
)
HOOKS = "[{command: [a]}] | [{command: [b], privileged: true, user: root, environment: [A=1]}]"
# Each key's spellings, in YAML.
SPELLINGS = {
    "privileged": FLAGS,
    "read_only": FLAGS,
    "image": "b | c:${V1:-1} | ${COMPOSE_PROJECT_NAME}",
    "user": "root | '1000:1000' | ${NONE}",
    "pid": "host | 'container:x' | ''",
    "runtime": "runc | nvidia",
    "pids_limit": "10 | -1 | '${N:-20}'",
    "mem_limit": "1g | 512M | 1000000 | '${N:-2}gb'",
    "cap_add": "[SYS_ADMIN] | [NET_ADMIN, SYS_ADMIN] | [] | [BPF, !reset NET_RAW]",
    "command": "[a, b] | [c] | [] | null",
    "entrypoint": "[e] | ['$$HOME', '${V2}']",
    "environment": PAIRS,
    "labels": "[a=1] | {a: 2, b: x} | [b=y, c=z]",
    "sysctls": "[net.a=1] | {net.a: 0, kernel.b: 2}",
    "dns": "192.0.2.1 | [192.0.2.2, 192.0.2.1] | ${NONE}",
    "tmpfs": "/t | ['/t:size=1m', /u] | ['/t:size=2m']",
    "extra_hosts": "['h:host-gateway'] | {h: 192.0.2.1} | ['g=::1', 'h=192.0.2.1'] | {g: ['::1']}",
    "env_file": "a.env | [b.env, a.env] | [{path: no.env, required: false}] | [./b.env] "
    "| [{path: raw.env, format: raw}]",
    "volumes": "['./d:/d'] | ['../e:/d:ro'] | ['data:/d/:ro,z'] | [/anon] | ['~/h:/h:ro,rw'] "
    "| ['/abs/../x:/x', '.:/x:ro'] | ['${PWD}/p:/p'] | [{type: tmpfs, target: /d}] "
    "| [{type: bind, source: rel, target: /d, read_only: true}] | ['./d:/y:rshared'] "
    "| ['./d:/d:readonly'] | ['/a://d/./'] | ['..:/x:rw,ro'] | ['data:/d:nocopy'] "
    "| [{type: volume, source: data, target: /x}] | [{type: bind, source: '$NONE', target: /n}]",
    "networks": "[inner] | [outer, default] | {inner: {aliases: [x]}} | {outer: , inner: }",
    "ports": "['80:80'] | [81] | [{target: 80, published: '80'}] | ['127.0.0.1:82:83/udp'] "
    "| ['[::1]::84'] | ['${NONE}:85/TCP']",
    "secrets": "[one] | [{source: two, target: /run/secrets/one}] | [two, one]",
    "configs": "[one] | [{source: two, target: /one}]",
    "devices": "[/dev/a] | ['/dev/b:/dev/a:r'] | [{source: /dev/c, target: /dev/c}]",
    "logging": "{driver: syslog, options: {a: b}} | {driver: local} | {options: {c: d}}",
    "ulimits": "{nofile: 5} | {nofile: {soft: 1, hard: 2}, nproc: 3}",
    "healthcheck": "{test: [CMD, a]} | {test: [CMD, b], retries: 2} | {disable: true}",
    "deploy": "{labels: [a=1]} | {labels: {b: c}} | {restart_policy: {condition: any}}",
    "build": ". | ./ctx | {context: ../up, args: [A=1, CALLER]} | {args: {A: 2}, network: host} "
    "| 'https://example.com/r.git' | {additional_contexts: [x=./x], secrets: [one]}",
    "develop": "{watch: [{path: ./w, action: sync, target: /w}]}",
    "pre_start": HOOKS + " | [{image: other}]",
    "post_start": HOOKS,
    "profiles": "[debug] | [debug, gpu] | []",
    "stop_grace_period": "1m30s | 0s",
    "x-note": "a | b",
}
SOMETIMES = {
    "network_mode": "none | host | 'service:db' | ${MODE:-none}",
    "depends_on": "[db] | {db: {condition: service_healthy, required: false}}",
    "volumes_from": "[db] | ['db:ro'] | ['container:x']",
    "security_opt": "['seccomp=./p.json'] | ['no-new-privileges:true']",
    "group_add": "[docker] | ['44']",
}
MISTAKES = {
    "privileged": "maybe | ${NONE} | [true] | 1",
    "cap_add": "SYS_ADMIN | [[A]] | {A: b}",
    "user": "1000",
    "image": "'${NONE:?needed}' | '${' | '${A B}' | '${1}' | '${NONE:-x'",
    "volumes": "['${LOGS}:/in'] | ['/a:/b:ro:x'] | ['nowhere:/n'] | [{target: /t}] "
    "| [{type: bind, target: /t}] | [{type: disk, target: /t}] | ./a:/a",
    "networks": "[nowhere]",
    "secrets": "[nowhere]",
    "configs": "[nowhere]",
    "models": "[nowhere]",
    "depends_on": "[nowhere] | [agent] | {db: {condition: soon}}",
    "links": "[nowhere]",
    "ipc": "'service:nowhere'",
    "env_file": "no.env",
    "extends": "nowhere | {file: no.yaml, service: a}",
    "mem_limit": "lots",
    "cgroup": "other",
    "ports": "[a] | ['80:80/x'] | ['70000:80']",
    "stop_grace_period": "soon | '5'",
    "pull_policy": "sometimes",
    "devices": "['/a:/b:r:x']",
    "extra_hosts": "[h]",
    "security_opt": "[a, a]",
    "privilegd": "true",
    "novelty": "1",
    "healthcheck": "{novelty: 1} | true | {test: [a]} | {interval: soon}",
}
RESOURCES = {
    "networks": {
        "inner": "{internal: true} | {internal: '${OFF:-false}'} | {driver_opts: {a: b}} | null",
        "outer": "{} | {external: true} | {driver: macvlan} | {labels: [a=b]}",
    },
    "volumes": {"data": "null | {driver_opts: {type: none, o: bind, device: /etc}} | {name: n}"},
    "secrets": {"one": "{file: ./s} | {file: ~/s}", "two": "{environment: CALLER}"},
    "configs": {"one": "{file: c} | {file: ../c}", "two": "{content: '${V1}'}"},
}
WORDS = (
    "a", "b c", "$V1", "${V2}", "${V3:-d}", "${NONE-$V1}", "${V1:+y}", "${EMPTY+z}", "${EMPTY:-e}",
    "$$", "$$V1", "$ ", "${NONE:-${V2:-{x}}}", "${NONE:-{a} b}", "${V1:-}", "}", "#", " #c", "=",
    "${CALLER:?m}", "${CALLER:-${NONE:?m}}", "\\n", "\\$V1", "\\\\", "\\t", "\\q", "é", ":", "$A",
    "\\0101", "{", "${NONE:-a\\}b}", "${NONE:-$$}", "${NONE:-{}}", "$V1V", "$1",
    "\t", "${V1:-a:-b}",
)  # fmt: skip
NAMES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
OVERRIDES = [name.replace(".y", ".override.y") for name in NAMES]


@dataclass
class Case:
    files: dict[str, str] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    named: list[str] = field(default_factory=list)
    """What is given with -f."""
    folder: str = "."
    """Where the command runs."""


class Generator(random.Random):
    def chance(self, share):
        return self.random() < share

    def one_of(self, spellings):
        return self.choice(spellings.split(" | ")).strip()

    def text(self):
        return "".join(self.choices(WORDS, k=self.randint(0, 3)))

    def variables(self, names):
        lines = []
        for name in self.choices(names, k=self.randint(1, 5)):
            text, start = self.text(), self.choice(["", "", "", "export ", "  ", "# c\n\n"])
            forms = [text, text, f'"{text}"', f"'{text}'", f'"{text}\n\\"x" # c', f"'\\'{text}'"]
            sign = self.choice(["=", "=", "=", " = ", ": "])
            lines.append(start + name + ("" if self.chance(0.1) else sign + self.choice(forms)))
        if self.chance(0.01):
            lines.append(self.choice(["A B=1", 'A="open', "A$=1", "A=${"]))
        return "".join(line + self.choice(["\n", "\n", "\r\n"]) for line in lines)

    def settings(self, may_refer):
        chosen = {key: SPELLINGS[key] for key in self.sample(self.keys, self.randint(0, 5))}
        if may_refer and self.chance(0.15):
            chosen |= [self.choice(list(SOMETIMES.items()))]
        settings = {}
        for key, spellings in chosen.items():
            value = self.one_of(spellings)
            tagged = ["!reset null", f"!reset {value}", f"!override {value}"]
            settings[key] = self.choice(tagged) if self.chance(0.15) and value != "null" else value
        if self.chance(0.3):
            settings["working_dir"] = f"'/{self.text()}'"
        return settings

    def document(self, names, *, is_whole, bases=(), includes=()):
        anchors = [self.settings(False), self.settings(False)]
        lines = []
        for number, anchor in enumerate(anchors):
            lines += [
                f"x-{self.getrandbits(32)}: &a{number}",
                "  x-anchor: a",
                *self.block(anchor, 1),
            ]
        lines += [f"include: [{self.choice(includes)}]"] if includes else []
        lines += ["name: 'named${N}'"] * self.chance(0.1) + ["services:"]
        for name in names:
            own = ({"image": "a"} if is_whole else {"x-own": "a"}) | self.settings(name == "agent")
            if self.chance(0.3):
                own["<<"] = self.choice(["*a0", "[*a0, *a1]", "[*a1, *a0]"])
            if name == names[0] and bases and self.chance(0.4):
                own["extends"] = self.choice(bases)
            if name == "agent" and self.mistake:
                own |= [self.mistake]
            tag = " !override" * (is_whole and self.chance(0.05))
            lines += [f"  {name}:{tag}", *self.block(own, 2)]
        for section, resources in RESOURCES.items():
            if is_whole or self.chance(0.2):
                chosen = {name: self.one_of(each) for name, each in resources.items()}
                lines += [f"{section}:", *self.block(chosen, 1)]
        return "\n".join(lines) + "\n"

    def block(self, settings, depth):
        return [f"{'  ' * depth}{key}: {value}" for key, value in settings.items()]

    def case(self):
        # With few keys, files often meet on one.
        self.keys = self.sample(sorted(SPELLINGS), 7)
        self.mistake = None
        if self.chance(0.12):
            key = self.choice(sorted(MISTAKES))
            self.mistake = key, self.one_of(MISTAKES[key])
        case = Case(environment={"CALLER": "caller", "EMPTY": ""})
        self.add_documents(case)
        for folder in ("", "sub/", "lib/", "lib/deep/", "../", "empty/"):
            for name in ("a.env", "b.env"):
                case.files[folder + name] = self.variables(["A", "B", "C", "V1", "CALLER", "a.b-c"])
            case.files[folder + "raw.env"] = f'A="{self.text()}" \n# c\nCALLER\n  B=$A\r\n'
        for name in (".env", "sub/.env", "lib/.env", "other.env"):
            if name == "other.env" or self.chance(0.7):
                case.files[name] = self.variables(["V1", "V2", "V3", "CALLER"])
        self.add_choice_of_files(case)
        return case

    def add_documents(self, case):
        bases = ["db", "{service: db}", "{file: lib/base.yaml, service: base}"]
        includes = [
            "lib/part.yaml",
            "{path: [lib/part.yaml, lib/more.yaml]}",
            "{path: lib/part.yaml, project_directory: sub}",
            "{path: lib/part.yaml, env_file: other.env}",
            "lib/part.yaml, lib/part.yaml",
        ]
        deeper = ["{file: deep/base.yaml, service: base}", "root"]
        case.files |= {
            "lib/base.yaml": self.document(["base", "root"], is_whole=True, bases=deeper),
            "lib/deep/base.yaml": self.document(["base"], is_whole=True),
            "lib/deep/part.yaml": self.document(["deep"], is_whole=True),
            "lib/part.yaml": self.document(
                ["part", *["db"] * self.chance(0.3)],
                is_whole=True,
                bases=deeper[:1],
                includes=["deep/part.yaml"] * self.chance(0.3),
            ),
            "lib/more.yaml": self.document(["part"], is_whole=False),
            "sub/prod.yaml": self.document(["agent", "db"], is_whole=True),
            "sub/extra.yaml": self.document(["agent"], is_whole=False),
        }
        for name in ["prod.yaml", *self.sample(NAMES, self.choice([1, 1, 2, 3]))]:
            included = includes if self.chance(0.3) else ()
            usable = bases + ["part"] * bool(included)
            text = self.document(["agent", "db"], is_whole=True, bases=usable, includes=included)
            if self.chance(0.1):
                text += "---\n" + self.document(["agent"], is_whole=False)
            case.files[name] = text
        for name in ["dev.yaml", *self.sample(OVERRIDES, self.choice([0, 1, 1, 2]))]:
            case.files[name] = self.document(["agent", "db"], is_whole=False, bases=bases)

    def add_choice_of_files(self, case):
        files = self.choice(
            [["prod.yaml"], ["prod.yaml", "dev.yaml"], ["./prod.yaml", "sub/extra.yaml"]] * 3
            + [["sub/prod.yaml"], ["sub/prod.yaml", "sub/extra.yaml"]] * 2
            + [["no.yaml"]]
        )
        separator = self.choice([":", ":", ","])
        listed = {"COMPOSE_FILE": separator.join(files)}
        listed |= {"COMPOSE_PATH_SEPARATOR": separator} if separator != ":" else {}
        for share, settings in [
            (0.3, listed),
            (0.1, {"COMPOSE_FILE": "prod.yaml"}),
            (0.2, {"COMPOSE_PROFILES": self.choice(["debug", "gpu, other", "*"])}),
            (0.15, {"COMPOSE_ENV_FILES": self.choice(["other.env", "other.env,a.env"])}),
            (0.15, {"COMPOSE_DISABLE_ENV_FILE": self.choice(["1", "true", "false"])}),
            (0.1, {"COMPOSE_PROJECT_NAME": "chosen"}),
        ]:
            if self.chance(share):
                place = self.choice([None, None, ".env", ".env", "other.env", "sub/.env"])
                if place:
                    lines = "".join(f"{name}={text}\n" for name, text in settings.items())
                    case.files[place] = lines + case.files.get(place, "")
                else:
                    case.environment |= settings
        if self.chance(0.2):
            case.named = files
        elif self.chance(0.05):
            case.folder = "empty"


def generate(seed):
    return Generator(seed).case()
