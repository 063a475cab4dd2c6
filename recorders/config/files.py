"""Reads a TOML, YAML or JSON config file, as people and their editors save it."""

from __future__ import annotations

import codecs
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from recorders._text import printable
from recorders.config.convert import WrittenFloat, parse_json, unique_keys
from recorders.config.size_limits import (
    MAX_BYTES,
    MAX_DEPTH,
    check_bounds,
    cyclic,
    too_deep,
    too_large,
)
from recorders.errors import ConfigError


def read_config_file(path: str) -> Mapping[Any, Any]:
    """Returns the file's top-level mapping. No `ConfigError` quotes a line: it may be secret."""
    what = f"The config file {printable(path)}"
    parsers = {".toml": _toml, ".yaml": _yaml, ".yml": _yaml, ".json": parse_json}
    parse = parsers.get(os.path.splitext(path)[1].lower())
    if parse is None:
        raise ConfigError(
            f"{what} must end in .toml, .yaml, .yml or .json. "
            "If you meant a recorder, pass it as recorder_type=NAME."
        )
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ConfigError(f"{what} cannot be read: {cause}. Check the path.") from None
    if len(data) > MAX_BYTES:
        raise too_large(what)
    text = _decode(data, what)
    try:
        value = parse(text, what) if text.strip() else None
    except RecursionError:
        raise too_deep(what) from None
    except ConfigError as error:
        raise ConfigError(f"{error}{_paste_marks(text)}") from None
    check_bounds(value, what)
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"{what} must hold keys and their values, such as recorder_type.")
    return value or {}


def _paste_marks(text: str) -> str:
    """Names what a chat or a word processor has left in the text: parsers give no clue to it."""
    for pattern, name in (
        ("(?m)^```", "a Markdown fence (```)"),
        ("[\u00a0\u200b]", "a no-break or zero-width space"),
        ("[\u2018\u2019\u201c\u201d]", "a curly quote"),
    ):
        if found := re.search(pattern, text):
            line = text.count("\n", 0, found.start()) + 1
            return f" Line {line} has {name}."
    return ""


def _decode(data: bytes, what: str) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{what} is not UTF-8 at line {line}. Save it as UTF-8.") from None
    return re.sub(r"\r+\n?", "\n", text)


def _toml(text: str, what: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    # The parser takes quadratic time over a dotted key, so one that is too deep must not reach it.
    part = r"""(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*"""
    if re.search(rf"(?m)(?:^|[{{,])[ \t\[]*(?:{part}){{{MAX_DEPTH + 1}}}", text):
        raise too_deep(what)
    try:
        return tomllib.loads(text, parse_float=WrittenFloat.of)
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        key = _key_on_line(text, int(at[1]) - 1 if at else -1)
        raise ConfigError(
            f"{what} is not valid TOML{key}: {printable(error)}. "
            "Text needs straight quotes, and true and false are in lower case."
        ) from None


def _key_on_line(text: str, index: int) -> str:
    lines = text.rstrip().split("\n")
    found = re.match(r"\s*([\w.-]{1,60})\s*(=|:(\s|$))", lines[min(index, len(lines) - 1)])
    return f" near the key {found[1]!r}" if found else ""


def _yaml(text: str, what: str) -> Any:
    import yaml

    loader = _yaml_loader(what)
    try:
        _check_yaml_events(yaml.parse(text, loader), what)
        documents = [doc for doc in yaml.load_all(text, loader) if doc is not None]
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and has its own limit.
            raise too_deep(what) from None
        line = error.problem_mark.line if error.problem_mark else 0
        raise ConfigError(
            f"{what} is not valid YAML at line {line + 1}{_key_on_line(text, line)}: "
            f"{printable(error.problem)}. Indent with spaces, and quote text with ': ' in it."
        ) from None
    except ConfigError:
        raise
    except (yaml.YAMLError, ValueError, LookupError):
        raise ConfigError(
            f"{what} is not valid YAML: it has a control character, or a value that does not "
            "fit its tag. Remove that."
        ) from None
    if len(documents) > 1:
        raise ConfigError(f"{what} holds several YAML documents. Remove the --- between them.")
    return documents[0] if documents else None


def _check_yaml_events(events: Any, what: str) -> None:
    """Applies the bounds before anything is built: merge keys copy what their aliases name."""
    import yaml

    total = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + 1
            total += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise cyclic(what)
            total += sizes.get(event.anchor, 0)
        if len(opened) > MAX_DEPTH:
            raise too_deep(what)
        if total > MAX_BYTES:
            raise too_large(what)


class _TaggedValue:
    """Stands for a value with a trainer's own YAML tag, which none of our keys can take."""


def _yaml_loader(what: str) -> Any:
    """A safe loader that leaves `no`, `007`, `12:30` and dates as text, for the key to decide."""
    import yaml

    def number(loader: Any, node: Any) -> Any:
        if re.fullmatch(r"0|-?[1-9]\d{0,30}", node.value):
            return int(node.value)
        if re.fullmatch(r"[-+]?(\d+\.\d*|\.\d+)([eE][-+]?\d+)?", node.value):
            return WrittenFloat.of(node.value)
        return node.value

    def truth(loader: Any, node: Any) -> Any:
        return {"true": True, "false": False}.get(node.value.lower(), node.value)

    def mapping(loader: Any, node: Any) -> Any:
        if id(node) not in checked:
            check_keys(node)
        return loader.construct_mapping(node, deep=True)

    def check_keys(node: Any) -> None:
        # Merging rewrites nodes, after which a key that overrides a merged one looks repeated.
        checked.add(id(node))
        if isinstance(node, yaml.MappingNode):
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            unique_keys(((key.value, None) for key in keys if key.value != "<<"), what)
            children = [value for _, value in node.value]
        else:
            children = node.value if isinstance(node, yaml.SequenceNode) else []
        for child in children:
            if id(child) not in checked:
                check_keys(child)

    checked: set[int] = set()
    result: Any = type("Loader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    constructors = {"int": number, "float": number, "bool": truth, "map": mapping}
    for tag, construct in {**constructors, "timestamp": lambda _, node: node.value}.items():
        result.add_constructor(f"tag:yaml.org,2002:{tag}", construct)
    result.add_constructor(None, lambda loader, node: _TaggedValue())
    return result
