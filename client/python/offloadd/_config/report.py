"""What `python -m offloadd config` prints."""

import json
from typing import Any

from . import rules
from .config import Config
from .keys import STATE, ZERO
from .reading import HONOURED, IDLE, REFUSED, WARNING, shown
from .values import AUTO


def _effective(config: Config) -> dict[str, Any]:
    values = {p: config.values.get(p, k.default) for p, k in config.keys.items()}
    if values[ZERO + "reduce_bucket_size"] != AUTO:
        values[ZERO + "reduce_bucket_size"] = rules.bucket_size(config)
    if values[STATE + "device"] == "none":
        values[STATE + "device"] = "cpu"
    nested: dict[str, Any] = {}
    for path, value in values.items():
        if config.keys[path].idle or config.keys[path].refusal or value is None:
            continue
        *sections, name = path.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return nested


def report(config: Config) -> str:
    lines = []
    for wanted in (HONOURED, IDLE, WARNING, REFUSED):
        lines += [
            f"{verdict:<10} {shown(path)[1:-1]}: {why}"
            for verdict, path, why in config.findings
            if verdict == wanted
        ]
    if config.refused:
        return "\n".join([*lines, "", "The config is refused."])
    settings = json.dumps(_effective(config), indent=2, default=str)
    return "\n".join([*lines, "", "The config is accepted. Effective settings:", settings])
