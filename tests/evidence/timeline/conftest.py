import pytest


@pytest.fixture
def private_xdg_folders():
    """Overrides the parent folder's: these tests list what appears in `tmp_path`."""
