"""From what a user gives as the config to a dict."""

import base64
import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson

from .._errors import ConfigError

_MOST_BYTES = 16 << 20


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice in one section")
        found[key] = value
    return found


def _bytes_of(source: str) -> tuple[bytes, str]:
    """The text, and its name for messages."""
    if source.lstrip().startswith("{"):
        return source.encode(), "the config"
    try:
        with Path(source).expanduser().open("rb") as file:
            return file.read(_MOST_BYTES), repr(source)
    except (OSError, ValueError, RuntimeError) as error:
        with contextlib.suppress(ValueError):
            if (text := base64.urlsafe_b64decode(source)).lstrip().startswith(b"{"):
                return text, "the config"
        why = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read the config {source!r}: {why}") from error


def load(source: object) -> Mapping[str, Any]:
    """Takes a dict, a file's path, the text itself, or that in base64."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise ConfigError(f"the config must be a dict or a file's path, not {source!r}")
    data, name = _bytes_of(os.fspath(source))
    try:
        text = data.decode(json.detect_encoding(data), errors="surrogateescape")
        parsed = hjson.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        why = "it ends too early" if isinstance(error, IndexError) else error
        raise ConfigError(f"{name} is not JSON or Hjson: {why}") from error
    if not isinstance(parsed, dict) or not text.strip():
        raise ConfigError(f"{name} must hold one object, as in {{...}}")
    return parsed
