"""An MkDocs hook: a page of the API reference for each public module, filled by mkdocstrings."""

import inspect
from functools import cache
from types import ModuleType

import oarlock
from oarlock.compat.paddle import v2

# Members that other parts of oarlock call, and that are no promise to users.
INTERNAL = {
    "LayerKind": "accepts_size input_name pair_steps paired refuse_empty source_name subject",
    "MissingExtraError": "of",
    "Run": "key_if_given",
    "Value": "holds_ids laid_out_as map_rows result",
}


def has_page(value):
    return isinstance(value, ModuleType) and not hasattr(value, "DESCRIPTOR")


def names_of(module):
    """Its `__all__`. Some of Paddle's modules have none, and offer what they define or rename."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__, key=str.lower)
    return [
        name
        for name, value in sorted(vars(module).items())
        if (inspect.isclass(value) or inspect.isfunction(value))
        and not name.startswith("_")
        and (value.__module__ == module.__name__ or value.__name__ != name)
    ]


def public_modules():
    """The roots and the modules that their names lead to, by name."""
    found = [oarlock, v2]
    for module in found:
        values = [getattr(module, name) for name in names_of(module)]
        found += [each for each in dict.fromkeys(filter(has_page, values)) if each not in found]
    return sorted(found, key=lambda module: module.__name__)


def summary(value):
    return (inspect.getdoc(value) or "").partition("\n\n")[0].replace("\n", " ")


def directive(path, **options):
    return f"::: {path}\n    options: {options!r}"


@cache
def public_classes():
    values = (getattr(module, name) for module in public_modules() for name in names_of(module))
    return set(filter(inspect.isclass, values))


def class_options(cls):
    """Show what the class declares, less what its signature or a public base shows already."""
    shown = {each for base in public_classes() & {*cls.__mro__[1:]} for each in base.__mro__}
    ancestry = [c for c in cls.__mro__ if c.__module__.startswith("oarlock.") and c not in shown]
    declared = [name for each in ancestry for name in (*inspect.get_annotations(each), *vars(each))]
    fields = getattr(cls, "__dataclass_fields__", getattr(cls, "_fields", ()))
    hidden = {*fields, *INTERNAL.get(cls.__name__, "").split()}
    members = [name for name in dict.fromkeys(declared) if name[0] != "_" and name not in hidden]
    public_bases = bool(shown) or issubclass(cls, BaseException)
    return {"members": members or False, "inherited_members": members, "show_bases": public_bases}


def entry(module, name, in_source):
    value, path = getattr(module, name), f"{module.__name__}.{name}"
    heading = f"## `{name}` {{ #{path} }}"
    if has_page(value):
        return f"{heading}\n\nThe module [`{value.__name__}`]({value.__name__}.md)."
    if hasattr(value, "DESCRIPTOR"):
        schema = getattr(value.DESCRIPTOR, "file", value.DESCRIPTOR).name
        return f"{heading}\n\nDefined in the protobuf schema [{schema}](../../{schema})."
    if in_source(path):
        return directive(path, **(class_options(value) if inspect.isclass(value) else {}))
    # Paddle's v2 modules make their names at import, so only the live object can describe them.
    call = f"{name}{inspect.signature(value)}" if callable(value) else f"{name} = {value!r}"
    return f"{heading}\n\n```py\n{call}\n```\n\n{summary(value) if callable(value) else ''}"


def page_of(module, in_source):
    about = directive(
        module.__name__, members=False, show_root_heading=False, show_root_toc_entry=False
    )
    entries = [entry(module, name, in_source) for name in names_of(module)]
    # A search should find the manual's pages first, and the other systems' names last.
    head = f"---\nsearch: {{boost: {0.2 if '.compat' in module.__name__ else 0.6}}}\n---"
    return "\n\n".join([head, f"# `{module.__name__}`", about, *entries])


def on_config(config):
    names = [module.__name__ for module in public_modules()]
    reference = next(part["Reference"] for part in config.nav if "Reference" in part)
    pages = next(part["Python API"] for part in reference if "Python API" in part)
    links = [{name.removeprefix("oarlock."): f"api/{name}.md"} for name in names]
    compat = [link for link, name in zip(links, names, strict=True) if ".compat" in name]
    pages += [*(link for link in links if link not in compat), {"Other systems": compat}]


def on_files(files, config):
    from mkdocs.structure.files import File
    from mkdocstrings import CollectionError

    handler = config.plugins["mkdocstrings"].get_handler("python")
    options = handler.get_options({})

    def in_source(path):
        try:
            found = handler.collect(path, options)
        except CollectionError:
            return False
        return not found.is_alias or found.resolved

    for module in public_modules():
        text = page_of(module, in_source)
        files.append(File.generated(config, f"api/{module.__name__}.md", content=text))


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri != "api.md":
        return markdown
    modules = public_modules()
    rows = [f"| [`{m.__name__}`](api/{m.__name__}.md) | {summary(m)} |" for m in modules]
    return "\n".join([markdown, "", "| Module | Has |", "|---|---|", *rows])
