import pytest

from tests.evidence.alarms.sinks import SECRET, Hook, Program


@pytest.fixture(autouse=True)
def private_xdg_folders(tmp_path, monkeypatch):
    """A flush finds all of a user's pending indexes, so each test is a user of its own."""
    for kind in ("state", "config"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / kind))
    monkeypatch.setenv("HOOK_SECRET", SECRET)


@pytest.fixture
def hook(lab_authority):
    with Hook(lab_authority) as server:
        yield server


@pytest.fixture
def program(tmp_path):
    running = Program(tmp_path)
    yield running
    running.dispatcher.close(0)


@pytest.fixture
def user_file(tmp_path):
    (tmp_path / "config/tightbox").mkdir(parents=True)
    return tmp_path / "config/tightbox/alarms.yaml"
