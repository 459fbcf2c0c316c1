"""Digests of the code that a party runs, for the parties to compare.

They cover text, never data: no argument, variable or input file goes in. Each is a party's own
word, so they catch mistakes and not liars.
"""

import ast
import hashlib
import inspect
import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any

from _mpcpack_hook import nested_code
from mpcpack.runtime.scripts import Script
from mpcpack.runtime.shipping.unpicklable import used_by

MAIN = "program"
ANY_PROGRAM = {MAIN: "any (--allow-different-programs)"}


def program_digests(program: Any) -> dict[str, str]:
    """The digest of a script or a function under MAIN, and of each module beside it by name."""
    if isinstance(program, Script):
        return _script_digests(program)
    return {MAIN: _digest("\n".join(_definitions(program, None, [])).encode())}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _script_digests(script: Script) -> dict[str, str]:
    if script.is_module:
        roots, name = [os.getcwd(), *sys.path], script.target
        if _module_file(f"{name}.__main__", roots):
            name += ".__main__"
        if (file := _module_file(name, roots)) is None:
            raise ValueError(f"There is no module named {script.target!r} with a file to compare.")
        root = file.parents[name.count(".")]
    else:
        file, name = Path(script.target).resolve(), ""
        file = file / "__main__.py" if file.is_dir() else file
        root = file.parent
    digests: dict[str, str] = {}
    unread = [(MAIN, name, file)]
    seen = {file}
    for label, name, file in unread:
        content = file.read_bytes()
        if file.suffix not in (".pyc", ".so", ".zip", ".pyz"):
            with suppress(SyntaxError, ValueError):  # the rank will say so, at the line
                content = decode_source(content).rstrip().encode()  # whatever its BOM or line ends
                package = name if file.stem == "__init__" else name.rpartition(".")[0]
                for module in _imported(ast.parse(content), package):
                    if (found := _module_file(module, [str(root)])) and found not in seen:
                        seen.add(found)
                        unread.append((f"{MAIN}'s module {module}", module, found))
        digests[label] = _digest(content)
    return digests


def _module_file(name: str, roots: list[str]) -> Path | None:
    """Finds a module without running its package."""
    origin = None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, roots)) is None:
            return None
        origin = spec.origin
        roots = [os.path.dirname(origin)] if origin else [os.path.join(at, part) for at in roots]
        roots = roots if spec.submodule_search_locations is not None else []
    return Path(origin) if origin else None


def _imported(tree: ast.AST, package: str) -> Iterator[str]:
    """Every name that an import in the tree may load as a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = []
            if isinstance(node, ast.ImportFrom):
                above = package.split(".")[: package.count(".") + 2 - node.level]
                base = [*(above if node.level else []), node.module or ""]
            for alias in node.names:
                parts = ".".join(filter(None, [*base, alias.name])).split(".")
                yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _definitions(value: Any, module: str | None, seen: list[Any]) -> Iterator[str]:
    """The text of a callable, and of the functions and classes of its module that it names."""
    while isinstance(value, partial):
        value = value.func
    if isinstance(value, MethodType):
        value = value.__self__
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else value
    if not isinstance(value, FunctionType | type):
        if module is None and inspect.isbuiltin(value):
            yield value.__qualname__
        elif module is None:
            yield from _definitions(type(value), None, seen)
        return
    if value in seen or module not in (None, value.__module__):
        return
    seen.append(value)
    if isinstance(value, type):
        parts = [*value.__bases__, *(getattr(one, "__func__", one) for one in vars(value).values())]
    else:
        yield _text(value)
        parts = [part for _, part in used_by(value)]
    for part in parts:
        yield from _definitions(part, value.__module__, seen)


def _text(function: FunctionType) -> str:
    """Bytecode differs between Python versions, so it serves only where there is no source."""
    if function.__name__ != "<lambda>":  # a lambda's source is its whole line, arguments and all
        with suppress(OSError):
            return textwrap.dedent(inspect.getsource(function))
    return "\n".join(map(_bytecode, nested_code(function.__code__)))


def _bytecode(code: CodeType) -> str:
    constants = [
        sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
        for constant in code.co_consts
        if not isinstance(constant, CodeType)
    ]
    return repr((code.co_code, code.co_names, constants))
