"""tightbox as an environment for Harbor: `harbor run --env tightbox.harbor:TightboxEnvironment`."""

from importlib import metadata

_SUPPORTED = "0.26"
_REMEDY = "In tightbox's folder, run: pip install '.[harbor]'"

try:
    _installed = metadata.version("harbor")
except metadata.PackageNotFoundError:
    raise ModuleNotFoundError(f"tightbox.harbor needs Harbor. {_REMEDY}", name="harbor") from None
if not _installed.startswith(f"{_SUPPORTED}."):
    raise ImportError(
        f"tightbox.harbor needs Harbor {_SUPPORTED}, and this is {_installed}, whose interface "
        f"may differ. {_REMEDY}"
    )

from tightbox.harbor.environment import TightboxEnvironment  # noqa: E402

__all__ = ["TightboxEnvironment"]
