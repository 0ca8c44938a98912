"""Fetch and unpack the published packages in packages.txt, without running any of their code.

python -m benchmarks.secrets.corpus FOLDER --index URL_OF_A_SIMPLE_PYTHON_INDEX
"""

from __future__ import annotations

import argparse
import html
import re
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin
from urllib.request import urlopen, urlretrieve


class Package(NamedTuple):
    part: str
    form: str
    name: str
    version: str

    def folder(self, corpus: Path) -> Path:
        """Debian's packages make up one system between them."""
        name = "debian" if self.form == "deb" else f"{self.form}-{self.name.replace('/', '-')}"
        return corpus / self.part / name


def packages() -> list[Package]:
    lines = Path(__file__).with_name("packages.txt").read_text().splitlines()
    rows = (line.split() for line in lines if line and not line.startswith("#"))
    return [
        Package(part, form, *each.partition("=")[::2])
        for part, form, *rest in rows
        for each in rest
    ]


def download(package: Package, index: str, scratch: Path) -> Path:
    name, version = package.name, package.version
    if package.form == "sdist":
        # pip would run the package's build to learn its metadata.
        page = f"{index.rstrip('/')}/{name}/"
        with urlopen(page, timeout=120) as reply:
            links = re.findall(r'href="([^"#]+\.tar\.gz)', reply.read().decode())
        link = next(each for each in links if each.endswith(f"-{version}.tar.gz"))
        urlretrieve(urljoin(page, html.unescape(link)), scratch / link.rpartition("/")[2])
    else:
        command = {
            "wheel": ["pip", "download", "--no-deps", "--only-binary=:all:", f"{name}=={version}"],
            "npm": ["npm", "pack", "--ignore-scripts", f"{name}@{version}"],
            # A Debian archive keeps only its current version.
            "deb": ["apt-get", "download", name],
        }[package.form]
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
    (archive,) = scratch.iterdir()
    return archive


def unpack(package: Package, archive: Path, folder: Path) -> None:
    """Source lies as a checkout does, and anything else where its installer would put it."""
    folder.mkdir(parents=True, exist_ok=True)
    if package.form == "deb":
        subprocess.run(["dpkg-deb", "--extract", archive, folder], check=True)
    elif package.form == "wheel":
        with zipfile.ZipFile(archive) as wheel:
            wheel.extractall(folder / "site-packages")
    else:
        with tarfile.open(archive) as tar:
            tar.extractall(
                folder / "node_modules" if package.form == "npm" else folder, filter="data"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--index", required=True)
    options = parser.parse_args()
    for package in [each for each in packages() if not each.folder(options.folder).exists()]:
        with tempfile.TemporaryDirectory() as scratch:
            archive = download(package, options.index, Path(scratch))
            unpack(package, archive, package.folder(options.folder))
            print(package.part, package.form, package.name, archive.name, flush=True)


if __name__ == "__main__":
    main()
