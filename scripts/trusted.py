"""An import-linter contract: a closed list of trusted modules, within a number of lines."""

import sys
from pathlib import Path

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


def lines_of(module: str) -> int:
    path = Path(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return len(file.read_text().splitlines())


class TrustedModules(Contract):
    """The `modules` import only each other, the standard library and the `libraries`."""

    modules = fields.ListField(subfield=fields.StringField())
    libraries = fields.ListField(subfield=fields.StringField())
    max_lines = fields.IntegerField()

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        known = {*self.modules, *self.libraries, *sys.stdlib_module_names}
        problems = [
            f"{module} imports {imported}, which is not trusted."
            for module in self.modules
            for imported in sorted(graph.find_modules_directly_imported_by(module) - known)
        ]
        if (lines := sum(map(lines_of, self.modules))) > self.max_lines:
            problems.append(f"They have {lines} lines, which is over {self.max_lines}.")
        return ContractCheck(kept=not problems, metadata={"problems": problems})

    def render_broken_contract(self, check: ContractCheck) -> None:
        for problem in check.metadata["problems"]:
            output.print_error(problem)
