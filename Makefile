# `make demo` and `make test` do all the set-up. To choose the interpreter: make PYTHON=/path/to/python

BIN := .venv/bin
LAYERS := netpolicy evidence proxy sandboxes audits
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
# One more process than cores, since many tests wait on timers.
PARALLEL := --numprocesses $$(($$(nproc) + 1)) --maxprocesses 4 --dist worksteal

.PHONY: demo test test-heavy test-long test-slow test-images test-harbor test-projects test-agents test-audits test-docker-audit test-vm soak bench docs lint programs

demo: .venv/installed
	$(BIN)/tightbox run examples/demo/task.yaml -- python3 agent.py
	@echo
	$(BIN)/tightbox audit examples/demo/task.yaml

test: programs .venv/developing
	$(BIN)/pytest $(PARALLEL) $(or $(TESTS),-m "not heavy")

# The tests that start a Docker engine or a Ray cluster. Only root has the former.
test-heavy: programs .venv/developing
	$(BIN)/pytest $(PARALLEL) -m heavy $(TESTS)

# Both, with the long form of each test that has one.
test-long: programs .venv/developing
	TIGHTBOX_LONG_TESTS=1 $(BIN)/pytest $(PARALLEL) $(TESTS)

# Interruptions, hostile agents and further set-ups for Inspect, batches and Ray. It needs root.
test-slow: programs .venv/developing
	$(BIN)/pytest $(or $(TESTS),$(wildcard tests/*/slow_*.py))

# Debian images, a real registry, and the comparisons with umoci and buildah. It needs root.
test-images: programs .venv/developing
	$(BIN)/python -m tests.images.prepare
	$(BIN)/pytest $(PARALLEL) $(or $(TESTS),$(wildcard tests/images/real_*.py))

# Harbor, in an environment of its own, on the Debian images. It needs root.
test-harbor: programs .venv/developing
	$(BIN)/python -m tests.images.prepare
	$(BIN)/python -m tests.harbor.install
	PYTHONDONTWRITEBYTECODE= .programs/harbor/bin/pytest $(PARALLEL) $(or $(TESTS),$(wildcard tests/harbor/real_*.py))

# Five real projects, each scored inside tightbox and outside it. They are downloaded first.
test-projects: programs .venv/developing
	$(BIN)/python -m tests.projects.download
	$(BIN)/pytest $(PARALLEL) tests/projects/scores.py $(TESTS)

# The real agent programs, each against a scripted model. They take 3 GB in .programs.
test-agents: programs .venv/developing
	$(BIN)/python -m tests.agents.install
	$(BIN)/pytest $(PARALLEL) tests/agents/real_programs.py $(TESTS)

# Every example's audit, 20 times in a row, idle and then with every processor busy.
test-audits: .venv/installed
	$(BIN)/python tests/audits/repeat.py $(TIMES)

# The full audit of a Docker task, under runc and under gVisor. It needs root.
test-docker-audit: programs .venv/developing
	$(BIN)/pytest tests/audits/docker/full_audit.py $(TESTS)

# Debian's kernel with systemd and cgroup v2, under QEMU. For choices: make test-vm VM=--help
test-vm: .venv/developing
	$(BIN)/python -m tests.vm $(VM) $(TESTS)

# The long forms of the endurance and fuzzing tests, which CONTRIBUTING.md describes.
soak: export TIGHTBOX_LONG_TESTS = 1
soak: programs .venv/developing
	$(BIN)/pytest -rP $(or $(TESTS),tests/endurance tests/fuzzing)

# Each row of docs/project/performance.md beside its peer. It needs root. For some: make bench PARTS=traffic
bench: programs .venv/developing
	$(BIN)/python -m tests.in_lab $(BIN)/python -m benchmarks.speed $(PARTS)

# Root gets what is missing installed. Anyone else is told how, and the tests that need it fail.
programs: | $(BIN)/python
	@$(BIN)/python tests/clients/programs.py || true

# Rewrites the manual's tables that come from the code.
docs: .venv/installed
	$(BIN)/python -m scripts.reference

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m tests.harbor.install
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	python="$$(sh scripts/find-python $(PYTHON))" && "$$python" -m venv .venv || { rm -rf .venv; exit 1; }

# pip compiles what it installs, but not an editable package. Where Python may not write bytecode
# itself, every start would compile tightbox again.
.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) install --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q tightbox $(addprefix tightbox/,$(LAYERS))
	@touch $@

# pip would compile on one core. Like pip, pass over files that are not Python 3.
.venv/tools: .venv/installed
	$(PIP) install --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	@touch $@

# The tests run with no network, so those that install tightbox get their wheels from here.
.venv/developing: .venv/tools
	$(PIP) wheel --constraint constraints.txt --wheel-dir .venv/wheels . setuptools
	rm -rf build .venv/wheels/tightbox-*
	@touch $@
