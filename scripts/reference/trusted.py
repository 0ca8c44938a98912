"""The table of the proxy's trusted modules, from the contract that holds them."""

import tomllib
from itertools import groupby

from scripts.reference import DOCS, table


def trusted() -> str:
    settings = tomllib.loads((DOCS.parent / "pyproject.toml").read_text())["tool"]["importlinter"]
    (contract,) = (each for each in settings["contracts"] if each["type"] == "trusted")
    names = sorted(each.rsplit(".", 1) for each in contract["modules"])
    rows = [
        (f"`{package}`", ", ".join(f"`{name}`" for _, name in members))
        for package, members in groupby(names, lambda each: each[0])
    ]
    rows.append(("Libraries", ", ".join(contract["libraries"])))
    return table(("Package", "Modules"), rows)


TABLES = {"trusted": trusted}
