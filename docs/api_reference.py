"""Write api.md and the pages in api/ from the public names: `make api-reference`.

Docstrings and annotations are read from the source, since their run-time forms differ between
versions of Python.
"""

import ast
import enum
import inspect
import re
import sys
import textwrap
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

import oarlock

DOCS = Path(__file__).parent
NOTE = "<!-- Written by `make api-reference`, from the docstrings. -->"
MOST_LINES = 430
WIDTH = 100
INTRODUCTION = """\
Every public name, with its signature and docstring. These names
[keep working](development.md#compatibility). A member of a class that is not listed may change, and
so may a name that only occurs in annotations, such as `ReaderLike`."""

# Members that other parts of oarlock call, and that are no promise to users.
INTERNAL = {
    "LayerKind": "accepts_size input_name pair_steps paired refuse_empty source_name subject",
    "MissingExtraError": "of",
    "Run": "key_if_given",
    "Value": "holds_ids laid_out_as map_rows result",
}


class Entry(NamedTuple):
    """One public name. Its `doc` is None if it should have a docstring and has none."""

    name: str
    signature: str
    doc: str | None
    members: tuple[str, ...] = ()

    def lines(self):
        code = self.signature and f"```py\n{self.signature}\n```"
        parts = [f"## `{self.name}`", code, self.doc, *self.members]
        return ["", *"\n\n".join(filter(None, parts)).splitlines()]


def public_modules(module=oarlock):
    """The module, and those that its `__all__` leads to."""
    yield module
    for value in (getattr(module, name) for name in module.__all__):
        if isinstance(value, ModuleType) and hasattr(value, "__all__"):
            yield from public_modules(value)


@cache
def public_classes():
    values = (getattr(each, name) for each in public_modules() for name in each.__all__)
    return {value for value in values if inspect.isclass(value)}


@cache
def source_of(module_name):
    return ast.parse(Path(sys.modules[module_name].__file__).read_text(encoding="utf-8"))


def named(body, name):
    """The last definition of `name`: it follows any overloads. A setter does not count."""
    found = [
        node
        for node in body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        and node.name == name
        and not any(ast.unparse(each).endswith(".setter") for each in node.decorator_list)
    ]
    return found[-1] if found else None


def definition(value):
    node = source_of(value.__module__)
    for name in value.__qualname__.split("."):
        node = node and named(node.body, name)
    return node


def assignment(module_name, name):
    """The source of what a module, or the one that it imports it from, assigns to `name`."""
    for node in source_of(module_name).body:
        if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
            return assignment(node.module, name)
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if ast.unparse(target) == name:
                return ast.unparse(node.value)
    raise SystemExit(f"api_reference.py cannot find where {module_name} defines {name}.")


def ancestry(cls):
    """The class and its bases in oarlock, nearest first."""
    return [each for each in cls.__mro__ if each.__module__.startswith("oarlock.")]


def markdown(doc):
    """A docstring, with its sections as lists, and no formula or name read as markup."""
    if doc is None:
        return None
    paragraphs = []
    for paragraph in doc.split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        if re.fullmatch(r"(Args|Attributes|Raises):", title):
            items = escaped(textwrap.dedent(rest))
            listed = re.sub(r"^([^\s:][^:\n]*):", quoted_item, items, flags=re.MULTILINE)
            paragraphs += [title.replace("Args", "Arguments"), listed]
        else:
            paragraphs.append(paragraph if title.startswith("    ") else escaped(paragraph))
    return "\n\n".join(paragraphs)


def quoted_item(match):
    return "- `" + match[1].replace("\\", "") + "`:"


def escaped(text):
    markup = r"`[^`]*`|(\*+(?=[^\s*])|(?<!\w)_+|<(?=\w)|(?<=\])\()"
    return re.sub(markup, lambda m: "".join("\\" + c for c in m[1]) if m[1] else m[0], text)


def annotation_text(node):
    return node.value if isinstance(getattr(node, "value", None), str) else ast.unparse(node)


def declared(node):
    """The annotation and the default, as nodes, of a function's arguments or a class's fields."""
    if isinstance(node, ast.ClassDef):
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        return {each.target.id: (each.annotation, each.value) for each in fields}
    given = node.args
    positional = given.posonlyargs + given.args
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    arguments = [*positional, *given.kwonlyargs, given.vararg, given.kwarg]
    pairs = zip(arguments, [*defaults, *given.kw_defaults, None, None], strict=True)
    return {each.arg: (each.annotation, default) for each, default in pairs if each}


def is_plain(value):
    return value is None or type(value) in (bool, int, float, str)


def signature(start, function, nodes, returns=None, bound=False):
    """The call of `function`, whose arguments the `nodes` declare, wrapped to the page's width."""
    known = {name: each for node in reversed(nodes) for name, each in declared(node).items()}
    parts, starred = [], False
    for each in list(inspect.signature(function).parameters.values())[bound:]:
        if each.name.startswith("_"):
            continue
        if each.kind is each.KEYWORD_ONLY and not starred:
            parts.append("*")
        starred |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        annotation, default = known[each.name]
        text = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name
        text += f": {annotation_text(annotation)}" if annotation else ""
        if each.default is not each.empty:
            text += f" = {repr(each.default) if is_plain(each.default) else ast.unparse(default)}"
        parts.append(text)
    end = f") -> {annotation_text(returns)}" if returns else ")"
    lines = [f"{start}(" + ("" if parts else end)]
    for at, part in enumerate(parts):
        part += end if at == len(parts) - 1 else ","
        if at and len(lines[-1]) + len(part) >= WIDTH:
            lines.append("   ")
        lines[-1] += (" " if at else "") + part
    return "\n".join(lines)


def function_of(cls, name):
    """The function behind a method or a property of any sort, or None for a plain attribute."""
    value = inspect.getattr_static(cls, name, None)
    forms = [value, *(getattr(value, each, None) for each in ("fget", "func", "__func__"))]
    return next((inspect.unwrap(each) for each in forms if inspect.isfunction(each)), None)


def member(cls, name):
    """A method, a property or a field as a list item, with the nearest docstring that it has."""
    nodes = [definition(each) for each in ancestry(cls)]
    function = function_of(cls, name)
    if function is None:
        annotations = [declared(node)[name][0] for node in nodes if name in declared(node)]
        return f"- `{name}: {annotation_text(annotations[0])}`" if annotations else f"- `{name}`"
    if function.__name__ != name and hasattr(cls, function.__name__):
        return f"- `{name}`: another name for `{function.__name__}`."
    node = definition(function)
    if node is None:
        return f"- `{name}`"
    value = inspect.getattr_static(cls, name)
    if isinstance(value, property | cached_property):
        head = f"{name}: {annotation_text(node.returns)}"
    else:
        start = f"{cls.__name__}.{name}" if isinstance(value, classmethod | staticmethod) else name
        bound = not isinstance(value, staticmethod)
        head = " ".join(signature(start, function, [node], node.returns, bound).split())
    docs = (ast.get_docstring(found) for each in nodes if (found := named(each.body, name)))
    doc = markdown(next(filter(None, docs), None))
    return f"- `{head}`" + (":\n" + textwrap.indent(doc, "  ") if doc else "")


def class_entry(name, cls):
    nodes = [definition(each) for each in ancestry(cls)]
    doc = markdown(ast.get_docstring(nodes[0]))
    if issubclass(cls, enum.Enum):
        return Entry(name, f"class {name}", doc, ("\n".join(f"- `{m}`" for m in cls.__members__),))
    public = [each for each in cls.__mro__[1:] if each in public_classes()]
    nearest = [each for each in public if not any(each in p.__mro__[1:] for p in public)]
    built_in = [each for each in cls.__bases__ if each.__module__ == "builtins"]
    bases = [f"`{each.__name__}`" for each in nearest + built_in if each not in (object, tuple)]
    makers = [found for node in nodes if (found := named(node.body, "__init__"))]
    has_fields = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "_fields")
    if has_fields or makers:
        call = signature(f"class {name}", cls, makers[:1] + nodes)
        arguments = set(inspect.signature(cls).parameters)
    else:
        call, arguments = f"class {name}", set()
    shown_elsewhere = {each for base in public for each in base.__mro__}
    own = [each for each in ancestry(cls) if each not in shown_elsewhere]
    names = {key for each in own for key in (*vars(each), *declared(definition(each)))}
    names -= {each for each in arguments if function_of(cls, each) is None}
    names -= set(INTERNAL.get(name, "").split())
    members = [member(cls, each) for each in sorted(names) if not each.startswith("_")]
    heritage = f"Extends {' and '.join(bases)}." if bases else ""
    return Entry(name, call, doc, (heritage, "Members:" * bool(members), "\n".join(members)))


def schema_link(file):
    return f"[{Path(file.name).name}](../../{file.name})"


def entry(module, name):
    value = getattr(module, name)
    if isinstance(value, ModuleType):
        return Entry(name, "", f"The messages of {schema_link(value.DESCRIPTOR)}.")
    if hasattr(value, "DESCRIPTOR"):
        kind = "enum" if isinstance(value, EnumTypeWrapper) else "message"
        return Entry(name, "", f"A protobuf {kind} of {schema_link(value.DESCRIPTOR.file)}.")
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return Entry(name, f"{name} = {assignment(module.__name__, name)}", "")
    if value.__name__ != name and value.__name__ in module.__all__:
        return Entry(name, "", f"Another name for `{value.__name__}`.")
    if inspect.isclass(value):
        return class_entry(name, value)
    node = definition(value)
    call = signature(name, value, [node], node.returns)
    return Entry(name, call, markdown(ast.get_docstring(node)))


@cache
def entries_of(module):
    """Its public names that are not modules with a page, and first its constants as one entry."""
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    constants = [f"{name} = {value!r}" for name, value in values.items() if is_plain(value)]
    entries = [Entry("constants", "\n".join(constants), "")] if constants else []
    return entries + [
        entry(module, name)
        for name, value in values.items()
        if not (is_plain(value) or (isinstance(value, ModuleType) and hasattr(value, "__all__")))
    ]


def doc_of(module):
    return markdown(ast.get_docstring(source_of(module.__name__)))


def undocumented():
    """The public modules, classes and functions that have no docstring."""
    return [module.__name__ for module in public_modules() if doc_of(module) is None] + [
        f"{module.__name__}.{each.name}"
        for module in public_modules()
        for each in entries_of(module)
        if each.doc is None
    ]


def parts_of(entries):
    """The entries, in as few pages as will hold them."""
    parts, room = [], 0
    for each in entries:
        if len(each.lines()) > room:
            parts.append([])
            room = MOST_LINES
        parts[-1].append(each)
        room -= len(each.lines())
    return parts


def fresh_pages():
    """The text of each page, by its path."""
    pages, index = {}, ["# API reference", "", NOTE, "", INTRODUCTION]
    for module in public_modules():
        doc, parts = doc_of(module) or "", parts_of(entries_of(module))
        index += ["", f"## `{module.__name__}`", "", doc.partition("\n\n")[0]]
        listed = []
        for number, part in enumerate(parts, 1):
            file = f"api/{module.__name__}{f'-{number}' if number > 1 else ''}.md"
            span = f", {part[0].name} to {part[-1].name}" if len(parts) > 1 else ""
            head = [f"# `{module.__name__}`{span}", "", NOTE, "", doc, "", "[All names](../api.md)"]
            pages[DOCS / file] = head + [line for each in part for line in each.lines()]
            listed += [f"[{each.name}]({file}#{each.name.lower()})" for each in part]
        if listed:
            index += ["", textwrap.fill(", ".join(listed), 3 * WIDTH, break_on_hyphens=False)]
    pages[DOCS / "api.md"] = index
    return {path: "\n".join(lines) + "\n" for path, lines in pages.items()}


def stored_pages():
    paths = [*DOCS.glob("api.md"), *DOCS.glob("api/*.md")]
    return {path: path.read_text(encoding="utf-8") for path in paths}


if __name__ == "__main__":
    fresh = fresh_pages()
    for path in stored_pages().keys() - fresh.keys():
        path.unlink()
    (DOCS / "api").mkdir(exist_ok=True)
    for path, text in fresh.items():
        path.write_text(text, encoding="utf-8", newline="\n")
    if missing := undocumented():
        raise SystemExit(f"These have no docstring: {', '.join(missing)}.")
