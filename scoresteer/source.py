"""The source of a class that was defined in a script or a notebook, as a file that stands alone.

Running the script itself to get the class back would also run its training.
"""

import ast
import hashlib
import inspect
import linecache
import symtable
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType

from scoresteer.errors import UserError
from scoresteer.files import cache_dir, write_text

Definition = type | FunctionType


def is_users_own(module_name: str) -> bool:
    """Return whether a module is the user's own, and not Python's, ours, or an installed package's."""
    if module_name == "__main__":
        return True
    file = getattr(sys.modules.get(module_name), "__file__", None)
    installed = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return (
        bool(file) and not str(file).startswith(installed) and module_name.partition(".")[0] != "scoresteer"
    )


def as_file(definition: Definition) -> str:
    """Write the class or function with all that it uses to the cache, and return it as `file.py:Name`."""
    statements: dict[str, str] = {}
    _add(definition.__name__, definition, statements, set())
    imports = sorted(text for text in statements.values() if text.startswith(("import ", "from ")))
    rest = [text for text in statements.values() if text not in imports]
    source = "\n\n\n".join(["\n".join(["from __future__ import annotations", "", *imports]), *rest]) + "\n"
    path = cache_dir("code") / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    write_text(path, source)
    return f"{path}:{definition.__name__}"


def _add(name: str, value: object, statements: dict[str, str], started: set[str]) -> None:
    """Add the statement that gives `name` its value, after those that this one needs."""
    if name in started:
        return
    started.add(name)
    if isinstance(value, ModuleType):
        statements[name] = (
            f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
        )
    elif isinstance(value, Definition) and is_users_own(value.__module__):
        if name != value.__name__:
            _add(value.__name__, value, statements, started)
            statements[name] = f"{name} = {value.__name__}"
            return
        source = _source(value)
        namespace = _namespace(value)
        for used in sorted(
            set(_global_names(symtable.symtable(source, "<source>", "exec"))) & namespace.keys()
        ):
            _add(used, namespace[used], statements, started)
        statements[name] = source
    else:
        statements[name] = _import_of(name, value) or f"{name} = {_literal(name, value)}"


def _functions(definition: Definition) -> list[FunctionType]:
    """Return the function itself, or the methods that were written in the class."""
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    functions = [inspect.unwrap(member) for member in members if isinstance(member, FunctionType)]
    return [function for function in functions if linecache.getlines(function.__code__.co_filename)]


def _source(definition: Definition) -> str:
    """Return the definition's text. `inspect` finds no notebook's class, but its methods know their cell."""
    functions = _functions(definition)
    module_file = getattr(sys.modules.get(definition.__module__), "__file__", "")
    lines = linecache.getlines(functions[0].__code__.co_filename if functions else module_file)
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == definition.__name__:
            first = min(part.lineno for part in (node, *node.decorator_list))
            last = node.end_lineno or first
            if not functions or first <= functions[0].__code__.co_firstlineno <= last:
                return textwrap.dedent("".join(lines[first - 1 : last])).rstrip()
    raise UserError(
        f"The source of {definition.__name__} cannot be found. Define it in a file or a notebook."
    )


def _namespace(definition: Definition) -> Mapping[str, object]:
    functions = _functions(definition)
    namespace = dict(functions[0].__globals__ if functions else vars(sys.modules[definition.__module__]))
    for function in functions:
        namespace |= inspect.getclosurevars(function).nonlocals
    return {name: value for name, value in namespace.items() if not name.startswith("__")}


def _global_names(scope: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global())
    for inner in scope.get_children():
        yield from _global_names(inner)


def _import_of(name: str, value: object) -> str | None:
    module = getattr(value, "__module__", None)
    own_name = getattr(value, "__name__", None)
    if not module or not own_name or getattr(sys.modules.get(module), own_name, None) is not value:
        return None
    return f"from {module} import {own_name}" + ("" if own_name == name else f" as {name}")


def _literal(name: str, value: object) -> str:
    try:
        if ast.literal_eval(repr(value)) == value:
            return repr(value)
    except (ValueError, SyntaxError):
        pass
    raise UserError(
        f"Your class uses the global {name!r}, a {type(value).__name__}, which cannot be written to a file. "
        "Make it inside the class, or pass it to the constructor."
    )
