"""tightbox as a sandbox provider for Inspect. Importing this registers it, and the scorer."""

from importlib.util import find_spec

if find_spec("inspect_ai") is None:
    raise ModuleNotFoundError(
        "tightbox.inspect needs Inspect. In tightbox's folder, run: pip install '.[inspect]'",
        name="inspect_ai",
    )

from tightbox.inspect.config import TightboxConfig
from tightbox.inspect.provider import TightboxEnvironment
from tightbox.inspect.scorer import containment

__all__ = ["TightboxConfig", "TightboxEnvironment", "containment"]
