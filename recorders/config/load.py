"""Gathers the config from files, the environment, arguments and overlays. Later wins."""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from typing import Any, get_type_hints

from recorders._text import did_you_mean, find_typo, printable
from recorders.analysis.timeline.settings import Rates, StallLimits
from recorders.config.absl_flags import is_flag_values, read_flags
from recorders.config.convert import WrongTypeError, convert
from recorders.config.overlay import REPLACE, apply_overlay, is_delete, is_replace, replace
from recorders.config.recorder_names import BUILT_IN, BUILT_IN_SAMPLERS, recorder_name
from recorders.config.schema import Config, check_number
from recorders.config.size_limits import check_bounds, is_list
from recorders.errors import ConfigError
from recorders.job.model import DEFAULT_ROLE
from recorders.job.run_name import check_run_name

_PREFIX = "RECORDERS_"
_MAPPING = Mapping[str, Any]
#: For each kind of plugin: the key that selects them, the key of their options, and the built-ins.
_PLUGIN_KEYS = (
    ("recorder_type", "recorder_spec", BUILT_IN),
    ("sampler_type", "sampler_spec", BUILT_IN_SAMPLERS),
)
#: Trainers use these names for how they draw their data, so beside a trainer's own keys they are
#: taken for the trainer's.
_CONTESTED_KEYS = frozenset(("sampler_type", "sampler_spec", "sample_seconds"))
#: Where some keys came from, in words that follow "In", and the keys.
_Source = tuple[str, dict[str, Any]]


@functools.cache
def key_types() -> Mapping[str, Any]:
    """Returns every key, with its type."""
    types = {**get_type_hints(Config), **get_type_hints(StallLimits), **get_type_hints(Rates)}
    del types["limits"], types["rates"]
    return {**types, "overlay": _MAPPING, "roles": Mapping[str, _MAPPING | None]}


def _keys_among(names: Collection[Any]) -> list[str]:
    """Returns the keys that a source with these names may set."""
    is_shared = any(name not in key_types() for name in names)
    return [key for key in key_types() if not (is_shared and key in _CONTESTED_KEYS)]


def load_config(config: object, keys: Mapping[str, Any], environ: Mapping[str, str]) -> Config:
    """Returns the effective config of this process, given the arguments of `initialize`.

    Raises:
        ConfigError: Names the source, the key and the fix.
    """
    sources: list[_Source] = []
    overlays: list[_Source] = []
    roles: dict[str, list[_Source]] = {}
    for origin, given in _gather(config, keys, environ):
        with _blaming(origin):
            check_bounds(given, "The config")
            values = {key: _read(key, value) for key, value in given.items() if value is not None}
        overlays.append(_read_overlay(f"the overlay of {origin}", values.pop("overlay", {})))
        for role, overlay in values.pop("roles", {}).items():
            # Every role's is read, so that a mistake stops all of the job and not one role.
            read = _read_overlay(f"roles.{printable(role)} of {origin}", overlay or {})
            if "role" in read[1]:
                raise ConfigError(f"In {read[0]}: a role cannot set `role`. Set it at the top.")
            roles.setdefault(role, []).append(read)
        sources.append((origin, values))
    _flatten_specs([*sources, *overlays, *(one for some in roles.values() for one in some)])

    merged: dict[str, Any] = {}
    for _, values in sources:
        merged = _merge(merged, values)
    for overlay in overlays:
        merged = _overlay(merged, overlay)
    if roles:
        from recorders.job.identity import detect_role

        role = merged.get("role") or detect_role(environ) or DEFAULT_ROLE
        for overlay in roles.get(role, ()):
            merged = _overlay(merged, overlay)
        # With one entry, `roles` may name only a side role, which must not take the lead.
        if role in roles and len(roles) > 1:
            merged.setdefault("role_order", list(roles))
    check_bounds(merged, "The config")
    return _build(merged)


@contextlib.contextmanager
def _blaming(origin: str) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise type(error)(f"In {origin}: {error}") from None


def _gather(config: Any, keys: Mapping[str, Any], environ: Mapping[str, str]) -> list[_Source]:
    """Returns the sources' own keys, from the weakest source to the strongest."""
    weak: list[_Source] = []
    strong: list[_Source] = []
    if isinstance(config, str | os.PathLike):
        weak.append(_from_file(os.fspath(config)))
    elif is_flag_values(config):
        defaults, given = read_flags(config, [k for k in key_types() if k not in _CONTESTED_KEYS])
        weak.append(("the flags' defaults", _placed(defaults)))
        strong.append(("the flags", _placed(given)))
    elif isinstance(config, Mapping):
        strong.append(_from_mapping("the config", config))
    elif hasattr(config, "recorder_type"):
        strong.append(_from_object(config))
    elif config is not None:
        raise ConfigError(
            f"This {type(config).__name__} is not a config. Give keywords, a mapping, absl flags, "
            "a file's path, or an object with a recorder_type attribute."
        )
    if path := environ.get(f"{_PREFIX}CONFIG", "").strip():
        with _blaming(f"{_PREFIX}CONFIG"):
            weak.append(_from_file(path))
    _check_keys("the keywords", keys, shared=False)
    return [*weak, *_from_environment(environ), *strong, ("the keywords", dict(keys))]


def _from_file(path: str) -> _Source:
    from recorders.config.files import read_config_file

    return _from_mapping(printable(path), read_config_file(path))


def _from_mapping(origin: str, mapping: Mapping[Any, Any]) -> _Source:
    names = list(mapping)
    _check_keys(origin, names, shared="recorder_type" in names, could_share=True)
    keys = _keys_among(names)
    return origin, {name: mapping[name] for name in names if name in keys}


def _from_object(config: Any) -> _Source:
    origin = f"the {type(config).__name__}"
    names = [name for name in getattr(config, "__dict__", ()) if not name.startswith("_")]
    _check_keys(origin, names, shared=True)
    values = {key: getattr(config, key, None) for key in key_types() if key not in _CONTESTED_KEYS}
    # A trainer's method `run` is not a run's name.
    return origin, _placed({key: value for key, value in values.items() if not callable(value)})


def _placed(values: dict[str, Any]) -> dict[str, Any]:
    """Drops the -1 that scripts after PyTorch's examples keep until they know their place."""
    return {
        key: value
        for key, value in values.items()
        if not (key in ("rank", "world_size") and isinstance(value, int) and value == -1)
    }


def _from_environment(environ: Mapping[str, str]) -> Iterator[_Source]:
    known = {_PREFIX + key.upper(): key for key in (*key_types(), "config")}
    for variable in sorted(name for name in environ if name.startswith(_PREFIX)):
        if variable not in known:
            # Others are left alone: Kubernetes sets RECORDERS_PORT for a service of that name.
            word = variable[len(_PREFIX) :].lower()
            words = known.values()
            if meant := find_typo(word, words) or find_typo(f"recorder_{word}", words):
                raise ConfigError(
                    f"Unknown environment variable {printable(variable)}. "
                    f"Did you mean {_PREFIX}{meant.upper()}?"
                )
        elif known[variable] != "config" and environ[variable].strip():
            yield variable, {known[variable]: _unquote(environ[variable])}


def _unquote(text: str) -> str:
    """JSON may come percent-encoded, because `srun --export` cuts a value at its commas."""
    if not text.startswith(("%7B", "%5B")):
        return text
    from urllib.parse import unquote

    return unquote(text)


def _check_keys(
    origin: str, names: Collection[Any], *, shared: bool, could_share: bool = False
) -> None:
    """Refuses unknown keys; where a trainer's own are among them, only typos for one of ours."""
    known = _keys_among(names) if shared else list(key_types())
    unknown = [str(name) for name in names if name not in key_types()]
    # A typo in `recorder_type` makes all of a trainer's keys unknown, so typos come first.
    for name in unknown:
        if find_typo(name, known):
            raise ConfigError(f"In {origin}: unknown key {name!r}.{did_you_mean(name, known)}")
    if unknown and not shared:
        fix = did_you_mean(unknown[0], known) or f" The keys are {', '.join(known)}."
        fix += " A recorder's options go in recorder_spec."
        if could_share:
            fix += " A trainer's own keys may stand beside recorder_type, if that is there."
        raise ConfigError(f"In {origin}: unknown key {unknown[0][:80]!r}.{fix}")


def _read(key: str, value: Any) -> Any:
    """Converts and checks one key's value. Lists stay lists, for overlays to append to."""
    # As an optional value, "none" would mean the default samplers.
    value = convert(
        value, key_types()["recorder_type" if key == "sampler_type" else key], key, show=True
    )
    check_bounds(value, key)
    if key in ("recorder_type", "sampler_type"):
        names = (name.strip() for item in value for name in item.split(","))
        return [name for name in names if name.lower() not in ("", "none", "null")]
    if key == "metadata":
        return _json_value(value, key)
    if key == "stall_limits":
        return {
            name: check_number(f"{key}.{printable(name)}", seconds)
            for name, seconds in value.items()
        }
    if key in ("dir", "ring_dir"):
        if not value or "\0" in value:
            raise ConfigError(f"{key} is empty or has a NUL in it. Give a directory.")
        return os.path.expanduser(value)
    if key == "root_cause_rules":
        _check_root_cause_rules(value)
    elif key == "run" and value is not None:
        check_run_name(value)
    items = value if isinstance(value, tuple) else (value,)
    used = [check_number(key, item) if type(item) in (int, float) else item for item in items]
    return used if isinstance(value, tuple) else used[0]


def _check_root_cause_rules(rules: Mapping[str, str]) -> None:
    if not rules:
        return
    from recorders.summary.findings import ROOT_CAUSES

    for phrase, cause in rules.items():
        if not phrase.strip():
            raise ConfigError(
                "root_cause_rules has an empty phrase, which every error would match."
            )
        if cause not in ROOT_CAUSES:
            fix = did_you_mean(cause, ROOT_CAUSES) or f" The causes are {', '.join(ROOT_CAUSES)}."
            raise ConfigError(f"root_cause_rules has the unknown cause {cause[:80]!r}.{fix}")


def _json_value(value: Any, path: str) -> Any:
    """Returns metadata as the journal will give it back."""
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, Mapping):
        return {str(key): _json_value(item, f"{path}.{key}") for key, item in value.items()}
    if is_list(value):
        return [_json_value(item, path) for item in value]
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if value is None or isinstance(value, str | int):
        return value
    raise WrongTypeError(
        f"{printable(path)} is a {type(value).__name__} that JSON cannot hold. "
        "Give text, a finite number, true or false, or a list or mapping of those."
    )


def _read_overlay(origin: str, overlay: Mapping[str, Any]) -> _Source:
    """Converts an overlay's values as their keys require, and keeps its markers."""
    _check_keys(origin, overlay, shared=False)
    values: dict[str, Any] = {}
    with _blaming(origin):
        for key, value in overlay.items():
            if key in ("overlay", "roles"):
                raise ConfigError(f"an overlay cannot set `{key}`. Set it at the top.")
            if value is None or is_delete(value):
                values[key] = replace(None)
            elif is_replace(value):
                values[key] = replace(
                    None if value[REPLACE] is None else _read(key, value[REPLACE])
                )
            elif key in ("stall_limits", "root_cause_rules"):
                limits = convert(value, _MAPPING, key)
                deleted = {name: item for name, item in limits.items() if is_delete(item)}
                values[key] = (
                    _read(key, {n: limits[n] for n in limits if n not in deleted}) | deleted
                )
            elif isinstance(read := _read(key, value), list) and not is_list(value):
                values[key] = replace(read)  # "gcp,log" is a primitive as written.
            else:
                values[key] = read
    return origin, values


def _flatten_specs(sources: list[_Source]) -> None:
    """Rewrites `{"gcp": {"project": x}}`, which is how TOML reads it, as `gcp.project`."""

    def unmarked(value: Any) -> Any:
        return value[REPLACE] if is_replace(value) else value

    for type_key, spec_key, built_in in _PLUGIN_KEYS:
        names = set(built_in)
        for _, values in sources:
            names.update(map(recorder_name, unmarked(values.get(type_key)) or ()))
        for _, values in sources:
            spec = unmarked(values.get(spec_key)) or {}
            for name in [key for key in spec if key in names]:
                if isinstance(spec[name], Mapping) and not is_replace(spec[name]):
                    spec.update({f"{name}.{key}": item for key, item in spec.pop(name).items()})


def _merge(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Merges mappings by key. The newer keys come last, which settles `port` against `a.port`."""
    merged = {key: value for key, value in old.items() if key not in new}
    for key, value in new.items():
        both = isinstance(old.get(key), Mapping) and isinstance(value, Mapping)
        merged[key] = _merge(old[key], value) if both else value
    return merged


def _overlay(base: dict[str, Any], source: _Source) -> dict[str, Any]:
    origin, overlay = source
    if not overlay:
        return base
    specs = {}
    for _, spec_key, _ in _PLUGIN_KEYS:
        options = overlay.get(spec_key, {})
        spec = dict(base.get(spec_key, {}))
        for key in [key for key in options if key in spec]:
            old = spec.pop(key)
            # An option gets its type from its plugin, later: "9000" may be replaced by 9001.
            if isinstance(old, Mapping) or is_list(old):
                spec[key] = old
        specs[spec_key] = spec
    with _blaming(origin):
        merged = apply_overlay({**base, **specs}, overlay)
    return {key: value for key, value in merged.items() if value is not None}


def _build(merged: Mapping[str, Any]) -> Config:
    values: dict[str, Any] = {
        k: tuple(dict.fromkeys(v)) if isinstance(v, list) else v for k, v in merged.items()
    }

    def take(group: Any) -> Any:
        return group(**{f.name: values.pop(f.name) for f in fields(group) if f.name in values})

    limits = take(StallLimits)
    rates = take(Rates)
    config = Config(limits=limits, rates=rates, **values)
    if config.rank is not None and config.world_size and config.rank >= config.world_size:
        raise ConfigError(
            f"rank is {config.rank}, but world_size is {config.world_size}. "
            "Ranks count from 0, up to one less than world_size."
        )
    return config
