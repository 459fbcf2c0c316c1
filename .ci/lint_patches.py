"""Fails if a module outside mpcpack/compat/ changes CrypTen or torch."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

LIBRARIES = ("crypten", "torch")
PATCHERS = ("replace", "replacing")
SETTERS = ("setattr", "delattr", "patch", "object", "observable")


def root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def patches(tree: ast.Module) -> Iterator[int]:
    theirs = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            for alias in node.names:
                if (module or alias.name).partition(".")[0] in LIBRARIES:
                    theirs.add(alias.asname or alias.name.partition(".")[0])
                if module.startswith("mpcpack.compat") and alias.name in PATCHERS:
                    yield node.lineno
    theirs.discard("cfg")  # settings are there to be set
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            if root(node) in theirs:
                yield node.lineno
        elif isinstance(node, ast.Call) and node.args and root(node.args[0]) in theirs:
            name = node.func.attr if isinstance(node.func, ast.Attribute) else root(node.func)
            if name in SETTERS:
                yield node.lineno


def main(package: Path) -> int:
    found = [
        f"{path}:{line}: patches belong in compat/; observe a stub of compat/stubs.py instead"
        for path in sorted(package.rglob("*.py"))
        if not path.is_relative_to(package / "compat")
        for line in patches(ast.parse(path.read_bytes()))
    ]
    print("\n".join(found) or "No patch outside compat/.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
