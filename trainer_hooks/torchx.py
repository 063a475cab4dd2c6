"""Carries a TorchX app's metadata, roles and overlays to its workers, and keeps runner events.

    app = instrument(AppDef("ppo", roles=[learner, actor], metadata={"team": "rl"}))

Both names are for the process that submits. Workers call `measurement.initialize()` as usual.
"""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from recorders import ConfigError
from recorders.overlays import DELETE, replace
from trainer_hooks._common.session import guarded

if TYPE_CHECKING:
    from torchx.specs import AppDef, Role  # type: ignore[import-untyped, unused-ignore]

__all__ = ["RunnerEventHandler", "instrument"]

_NAMESPACE = "recorders"
_KIND = "config"
_OVERLAY_MARK = "__torchx_overlays__"
#: Keys of `AppDef.metadata` that hold settings, and so perhaps secrets, rather than facts.
_SETTINGS = (_NAMESPACE, "kubernetes", "kubernetes_mcad", "slurm", "aws_batch", "aws_sagemaker")
_MACROS = ("${app_id}", "${replica_id}")
_MAX_VARIABLE_BYTES = 128_000  # Linux refuses to start a process with a longer one.
_EVENTS_LOGGER = "torchx-events-null"


def instrument(app: AppDef) -> AppDef:
    """Fills in each role's environment, and returns the same app. Call it last, before submitting.

    `app.metadata` becomes the job's metadata. `app.metadata["recorders"]` is an overlay on every
    worker's config, and `role.metadata["recorders"]` one on that role's. The first role leads.

    Raises:
        ConfigError: Metadata or an overlay cannot be carried. The app is then unchanged.
    """
    names = [role.env.get("RECORDERS_ROLE", role.name) for role in app.roles]
    if len(set(names)) < len(names):
        raise ConfigError(f"The roles of an app need different names, but they are {names}.")
    shared = {
        "RECORDERS_METADATA": _facts(app.metadata),
        "RECORDERS_OVERLAY": _overlay(app.metadata, "AppDef.metadata"),
        "RECORDERS_ROLE_ORDER": names,
    }
    envs = [_environment(role, name, shared) for role, name in zip(app.roles, names, strict=True)]
    for role, env in zip(app.roles, envs, strict=True):
        role.env = env
    return app


class RunnerEventHandler(logging.Handler):
    """Appends each event of TorchX's runner, with its `app_metadata`, to a JSON Lines file.

    Use it as a context manager, or call `attach()` once. Run configs and exception texts are left
    out, since they may hold secrets. A file that cannot be written gives one warning.
    """

    def __init__(self, path: str | os.PathLike[str] = "runs/torchx-events.jsonl") -> None:
        super().__init__()
        self._path = Path(path).expanduser().absolute()
        self._metadata_by_app: dict[tuple[str, str], dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._path,)

    def attach(self) -> RunnerEventHandler:
        """Starts listening, until `close()`."""
        logger = logging.getLogger(_EVENTS_LOGGER)
        if not logger.isEnabledFor(logging.INFO):
            logger.setLevel(logging.INFO)  # TorchX 0.7 leaves its own events switched off.
        logger.addHandler(self)
        return self

    def close(self) -> None:
        logging.getLogger(_EVENTS_LOGGER).removeHandler(self)
        super().close()

    def __enter__(self) -> RunnerEventHandler:
        return self.attach()

    def __exit__(self, *_: object) -> None:
        self.close()

    @guarded
    def emit(self, record: logging.LogRecord) -> None:
        event = json.loads(record.getMessage())
        # Only the events of submitting carry the metadata; `status` and `wait` give just the id.
        app = event.get("scheduler"), event.get("app_id")
        metadata = self._metadata_by_app.get(app)
        if event.get("app_metadata") is not None:
            metadata = _facts(event["app_metadata"])
            if event.get("app_id"):
                self._metadata_by_app[app] = metadata
        start, length = event.get("start_epoch_time_usec"), event.get("wall_time_usec")
        line = {
            "time": record.created if start is None else start / 1e6,
            "seconds": None if length is None else length / 1e6,
            **{key: event.get(key) for key in ("api", "session", "scheduler", "app_id")},
            "app_metadata": metadata,
            "failed": bool(event.get("raw_exception") or event.get("exception_type")),
            "exception_type": event.get("exception_type"),
        }
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # One unbuffered write, so that the lines of several submitters do not mix.
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            os.write(file, json.dumps(line).encode() + b"\n")
        finally:
            os.close(file)


def _facts(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in metadata.items()
        if key not in _SETTINGS and not (isinstance(value, Mapping) and _OVERLAY_MARK in value)
    }


def _overlay(metadata: Mapping[str, Any], owner: str) -> Any:
    """Reads a mapping, JSON text, or what `set_overlay(target, "recorders", "config")` stored."""
    where = f'{owner}["{_NAMESPACE}"]'
    overlay = metadata.get(_NAMESPACE) or {}
    try:
        overlay = json.loads(overlay if isinstance(overlay, str) else _json(overlay, where))
    except (json.JSONDecodeError, RecursionError):
        overlay = None
    if not isinstance(overlay, dict):
        raise ConfigError(f"{where} must be a mapping of config keys, or that as JSON text.")
    if overlay.pop(_OVERLAY_MARK, False):
        if list(overlay) != [_KIND]:
            raise ConfigError(f'{where} holds the kinds {list(overlay)}. Use only "{_KIND}".')
        overlay = overlay[_KIND]
    return _with_our_markers(overlay, where)


def _with_our_markers(overlay: Any, where: str) -> Any:
    """Rewrites the keys made by TorchX's `PUT` and `DEL`."""
    if not isinstance(overlay, dict):
        return overlay
    result = {}
    for key, value in overlay.items():
        operator, _, name = key.partition(":")
        if operator == "__join__":
            raise ConfigError(f"{where} uses JOIN, but no config key is a list of dicts. Use PUT.")
        if operator in ("__put__", "__del__"):
            result[name] = replace(value) if operator == "__put__" else DELETE
        else:
            result[key] = _with_our_markers(value, where)
    return result


def _environment(role: Role, name: str, shared: Mapping[str, Any]) -> dict[str, str]:
    overlay = _overlay(role.metadata, f"Role({name!r}).metadata")
    carried = {**shared, "RECORDERS_ROLES": {name: overlay} if overlay else {}}
    # What is encoded came from an earlier call.
    env = {k: v for k, v in role.env.items() if k not in carried or not v.startswith("%")}
    for variable, value in carried.items():
        if value and variable in env:
            raise ConfigError(
                f"Role {name!r} sets {variable}, which instrument() would overwrite. "
                "Move its value to the metadata of the app or the role."
            )
        if value:
            env[variable] = _encode(value, variable)
    return {
        **env,
        "RECORDERS_ROLE": name,
        "RECORDERS_REPLICA": "${replica_id}",
        "RECORDERS_REPLICAS": str(role.num_replicas),
    }


def _encode(value: Any, variable: str) -> str:
    """Percent-encoded JSON: on Slurm TorchX cuts a value at each comma, and it rewrites `$$`."""
    text = quote(_json(value, f"The value for {variable}"), safe=":/")
    for macro in _MACROS:
        text = text.replace(quote(macro), macro)
    if len(text) > _MAX_VARIABLE_BYTES:
        raise ConfigError(
            f"{variable} would take {len(text):,} bytes, and a variable holds at most "
            f"{_MAX_VARIABLE_BYTES:,}. Put the rest in a file and set RECORDERS_CONFIG."
        )
    return text


def _json(value: Any, what: str) -> str:
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False, default=os.fspath)
    except (RecursionError, TypeError, ValueError):
        raise ConfigError(
            f"{what} cannot be written as JSON. Use text, finite numbers, true or false, and "
            "lists and dicts of those, with no cycle."
        ) from None
