"""Writes docs/reference from the docstrings and the C headers, without importing turnout or its hosts."""

import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "docs" / "reference"
NOTICE = "<!-- `make reference` writes this page from the docstrings and headers. Edit those instead. -->"
WIDTH = 100
# The command line is their interface.
COMMANDS = {"bench", "check", "cli", "demo"}
# Functions make these. Their constructors take a private type.
NOT_CONSTRUCTED = {"Quantized", "GroupedQuantized"}


def _section(match: re.Match[str]) -> str:
    """An indented section of a docstring, such as "Args:", whose entries become a list."""
    title, body = match[1].replace("Args", "Arguments"), textwrap.dedent(match[2])
    if title != "Returns":
        body = re.sub(r"(?m)^([\w*][\w*, ]*):", lambda names: f"- `{names[1]}`:", body)
        body = re.sub(r"(?m)^ +", "  ", body)
    return f"**{title}**\n\n{body}"


def _options(function: Any) -> Any:
    """The TypedDict of a function's `**options: Unpack[...]`, or None."""
    for parameter in function.parameters:
        if str(parameter.annotation).startswith("Unpack["):
            return function.modules_collection[parameter.annotation.slice.canonical_path]
    return None


def _docstring(thing: Any) -> str:
    text = thing.docstring.value if thing.docstring else ""
    if thing.is_function and (options := _options(thing)) and options.docstring:
        spelled_out = options.docstring.value
        text = re.sub(r"(?m)^( *)\*\*options$", lambda line: textwrap.indent(spelled_out, line[1]), text)
    return re.sub(r"(?m)^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)+)", _section, text)


def _parameter(name: str, annotation: Any, default: Any) -> str:
    typed = name if annotation is None else f"{name}: {annotation}"
    return typed if default is None else f"{typed} = {default}"


def _parameters(function: Any) -> Iterator[str]:
    kinds, starred = griffe.ParameterKind, False
    for p in function.parameters:
        if p.kind is kinds.keyword_only and not starred:
            yield "*"
        starred |= p.kind in (kinds.keyword_only, kinds.var_positional)
        if p.kind is kinds.var_keyword and (options := _options(function)):
            for name, option in options.all_members.items():
                if str(option.annotation).startswith("Annotated["):
                    kind, default, *_ = option.annotation.slice.elements
                    is_text = isinstance(default, griffe.ExprName)  # griffe reads a string here as a name.
                    yield _parameter(name, kind, repr(str(default)) if is_text else default)
                else:
                    yield _parameter(name, option.annotation, "...")
        elif p.kind in (kinds.var_positional, kinds.var_keyword):
            yield _parameter(("*" if p.kind is kinds.var_positional else "**") + p.name, p.annotation, None)
        elif p.name not in ("self", "cls"):
            yield _parameter(p.name, p.annotation, p.default)


def _signature(name: str, function: Any, returns: Any = None) -> str:
    parameters, end = list(_parameters(function)), ")" if returns is None else f") -> {returns}"
    line = f"{name}({', '.join(parameters)}{end}"
    if len(line) > WIDTH:
        line = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), end])
    return f"```python\n{line}\n```"


def _attribute(thing: Any) -> str:
    annotation = "" if thing.annotation is None else f": {thing.annotation}"
    return f"- `{thing.name}{annotation}`. {' '.join(_docstring(thing).split())}".removesuffix(". ")


def _class(name: str, kind: Any) -> Iterator[str]:
    if "__init__" in kind.all_members and name not in NOT_CONSTRUCTED:
        yield _signature(name, kind.all_members["__init__"])
    yield _docstring(kind)
    public = {key: member for key, member in kind.all_members.items() if not key.startswith("_")}
    attributes = [member for member in public.values() if member.is_attribute]
    # Those that `__init__` merely assigns are left out.
    listed = [_attribute(a) for a in attributes if a.value is None or "class-attribute" in a.labels]
    if listed and "**Attributes**" not in _docstring(kind):
        yield "\n".join(["**Attributes**\n", *listed])
    for key, method in public.items():
        if method.is_function and key != "extra_repr":
            overridden = [base[key] for base in kind.mro() if key in base.members]
            text = next(filter(None, map(_docstring, [method, *overridden])), "")
            yield from [f"#### `{name}.{key}`", _signature(key, method, method.returns), text]


def _exported(module: Any, name: str) -> Any:
    """A function hides the submodule of the same name that it comes from."""
    found = module[name]
    return found[name] if found.is_module and name in found.members else found


def _contents(names: list[str]) -> str:
    """The second of two headings that differ only in case, such as `Plan` and `plan`, ends in "-1"."""
    lower = [name.lower() for name in names]
    anchors = [name + "-1" * lower[:place].count(name) for place, name in enumerate(lower)]
    return ", ".join(f"[`{name}`](#{anchor})" for name, anchor in zip(names, anchors, strict=True))


def _module(module: Any, seen: set[str]) -> Iterator[str]:
    exports = {name: _exported(module, name) for name in map(str, module.exports or [])}
    new = {name: thing for name, thing in exports.items() if thing.canonical_path not in seen}
    depth = module.path.count(".")
    if depth <= 1:
        yield from [_docstring(module), _contents(list(new))]
    elif new:
        yield from [f"## `{module.path}`", _docstring(module)]
    for name, thing in new.items():
        seen.add(thing.canonical_path)
        if thing.is_function:
            yield from [f"### `{name}`", _signature(name, thing, thing.returns), _docstring(thing)]
        elif thing.is_class:
            yield from [f"### `{name}`", *_class(name, thing)]
        elif not thing.is_module:
            yield from [f"### `{name}`", _docstring(thing)]
    for child in _public_children(module) if depth else []:
        yield from _module(child, seen)


def _public_children(module: Any) -> list[Any]:
    children = sorted(module.modules.items())
    return [child for name, child in children if not child.is_alias and not name.startswith("_")]


def _comment(comment: str) -> str:
    """Its paragraphs. One that is indented holds a formula or a table."""
    text = re.sub(r"(?m)^(/\*| \*(?!/)) ?", "", comment).removesuffix("*/").strip()
    return "\n\n".join(f"```text\n{p}\n```" if p.startswith(" ") else p for p in text.split("\n\n"))


def _header(path: Path) -> Iterator[str]:
    text = re.sub(r"(?m)^#.*\n", "", path.read_text("utf-8"))
    items = re.findall(r"(?ms)^(/\*.*?\*/|typedef.*?^\} \w+;|TURNOUT_API.*?;)", text)
    yield from [f"## `turnout/{path.name}`", _comment(items[0])]
    entries: list[tuple[str, list[str]]] = []
    for previous, item in itertools.pairwise(["", *items[1:]]):
        commented = previous.startswith("/*")
        if item.startswith("/*"):
            continue
        if commented or item.startswith("typedef"):  # A function with no comment goes with its arguments.
            entries.append((_comment(previous) if commented else "", []))
        is_function = item.startswith("TURNOUT_API")
        entries[-1][1].append(" ".join(item.split()[1:]).replace("( ", "(") if is_function else item)
    for comment, code in entries:
        name = re.search(r"turnout_\w+(?= \{|\()", code[0])[0].removesuffix("_args")
        yield from [f"### `{name}`", comment, "\n".join(["```c", "\n\n".join(code), "```"])]


def _page(title: str, blocks: Iterable[str]) -> str:
    return "\n\n".join(block.strip("\n") for block in [NOTICE, f"# {title}", *blocks] if block) + "\n"


def pages() -> dict[Path, str]:
    """The text of each file."""
    package = griffe.load("turnout", search_paths=[ROOT / "python"], allow_inspection=False)
    modules = [package, *(child for child in _public_children(package) if child.name not in COMMANDS)]
    made = {f"{m.path}.md": _page(f"Reference for `{m.path}`", _module(m, set())) for m in modules}
    headers = [path for path in ROOT.glob("include/turnout/*.h") if path.name != "turnout.h"]
    headers.sort(key=lambda path: (path.name != "core.h", path.name))
    made["c.md"] = _page("Reference for the C API", [block for path in headers for block in _header(path)])
    summaries = [" ".join(_docstring(module).split("\n\n")[0].split()) for module in modules]
    rows = [
        f"| [`{m.path}`]({m.path}.md) | {summary} |" for m, summary in zip(modules, summaries, strict=True)
    ]
    table = "\n".join(["| Page | Covers |", "|---|---|", *rows, "| [C](c.md) | Every header of the C API. |"])
    made["README.md"] = _page(
        "API reference", ["A name that is not listed here is private, and may change.", table]
    )
    return {FOLDER / name: text for name, text in made.items()}


if __name__ == "__main__":
    written = pages()
    FOLDER.mkdir(exist_ok=True)
    for stale in set(FOLDER.glob("*.md")) - set(written):
        stale.unlink()
    for file, content in written.items():
        file.write_text(content, "utf-8")
