"""What the trials of several parts have in common."""

import sysconfig
from pathlib import Path

from tightbox import Sandbox

KINDS = ("github", "aws", "openai", "anthropic", "slack", "stripe", "database-url", "github")
PLANTED = ", ".join(f"{{name: c{n}, kind: {kind}, file: ~/c{n}}}" for n, kind in enumerate(KINDS))


def output_of(box: Sandbox, argv: list[str], **options: object) -> str:
    if (result := box.exec(argv, **options)).exit_code:
        raise RuntimeError(f"{argv[0]} failed: {result.stderr}")
    return result.stdout


def source_code(length: int) -> str:
    """From Python's own library, without its tests and tables of characters."""
    library, texts, total = Path(sysconfig.get_path("stdlib")), [], 0
    for path in sorted(library.rglob("*.py")):
        if not {"site-packages", "test", "encodings"} & set(path.relative_to(library).parts):
            texts.append(path.read_text(errors="replace"))
            if (total := total + len(texts[-1])) >= length:
                return "".join(texts)[:length]
    raise RuntimeError(f"{library} has only {total} characters of source code")
