"""Reads a config key by key, and gives each key a verdict."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._errors import ConfigError
from . import keys, params, text
from .keys import ZERO, Key
from .values import AUTO, anything, flag, word

HONOURED, IDLE, WARNING, REFUSED = "honoured", "no effect", "warning", "refused"
# DeepSpeed stops at a slip in these too, and going on would train something else.
_EXACT = ("fp16.", "bf16.", "torch_autocast.", "offloadd.", "optimizer.", "scheduler.")
_MATHEMATICS = ("fp16", "bf16", "optimizer", "scheduler", "gradient_clipping", keys.PASSES)


class Finding(NamedTuple):
    verdict: str
    path: str
    text: str


def shown(value: object) -> str:
    return json.dumps(value, default=str)


def _is_on(value: Any) -> bool:
    """For a feature's section or switch."""
    if not isinstance(value, Mapping):
        return word(value) not in ("false", "0", "no", "none", "", AUTO)
    for switch in ("enabled", "deepcompile"):
        if switch in value:
            return _is_on(value[switch])
    inner = [item for item in value.values() if isinstance(item, Mapping)]
    return any(map(_is_on, inner)) if inner else True


def _leaves(path: str, value: object) -> Iterator[str]:
    if isinstance(value, Mapping) and value:
        for name, item in value.items():
            yield from _leaves(f"{path}.{name}", item)
    else:
        yield path


class Reading:
    def __init__(self, source: object) -> None:
        self.given = text.load(source)
        self.values: dict[str, Any] = {}  # What it sets, by today's paths. Some may be AUTO.
        self.findings: list[Finding] = []
        self.keys = dict(keys.KEYS)
        self.optimizer: str | None = None  # A key of params.OPTIMIZERS.
        self.scheduler: Any = None  # A class.
        self._spelt: dict[str, str] = {}
        self._choose_types()
        self._sections = {
            path[:at] for path in self.keys for at, letter in enumerate(path) if letter == "."
        }
        self._read("", self.given)

    def __getitem__(self, path: str) -> Any:
        """The default stands in for AUTO."""
        value = self.values.get(path, AUTO)
        return self.keys[path].default if value == AUTO else value

    def section(self, prefix: str) -> dict[str, Any]:
        """What has an effect under `prefix`, defaults included. Refuses AUTO."""
        paths = [p for p, key in self.keys.items() if p.startswith(prefix) and not key.idle]
        self.need_filled(*paths)
        return {p.removeprefix(prefix): self[p] for p in paths if not self.keys[p].refusal}

    def need_filled(self, *paths: str) -> None:
        if unfilled := [path for path in paths if self.values.get(path) == AUTO]:
            raise ConfigError(
                f'the config has "auto" for {", ".join(unfilled)}. Only Trainer and Accelerate '
                "fill that in: give a value"
            )

    def say(self, verdict: str, path: str, why: str) -> None:
        """Replaces the finding that a key is honoured."""
        path = self._spelt.get(path, path)
        self.findings = [f for f in self.findings if (f.verdict, f.path) != (HONOURED, path)]
        self.findings.append(Finding(verdict, path, why))

    def _choose_types(self) -> None:
        for part in ("optimizer", "scheduler"):
            section = self.given.get(part)
            name = section.get("type") if isinstance(section, Mapping) else None
            known: Mapping[str, Key] | None = None
            if part == "optimizer" and word(name) in params.OPTIMIZERS:
                self.optimizer, known = word(name), params.OPTIMIZERS[word(name)]
            elif part == "scheduler" and name and (kind := params.scheduler_class(str(name))):
                self.scheduler, known = kind, params.scheduler_keys(kind)
            if known is None:
                self.keys[f"{part}.params"] = Key(idle="its type is not known")
            else:
                self.keys |= {f"{part}.params.{name}": key for name, key in known.items()}

    def _read(self, prefix: str, section: Mapping[str, Any], spelt_prefix: str = "") -> None:
        for name, value in section.items():
            spelt = f"{spelt_prefix or prefix}{name}"
            path = keys.RENAMED.get(f"{prefix}{name}", f"{prefix}{name}")
            if path + "." == ZERO and word(value) in ("true", "false"):
                path, value = ZERO + "stage", int(flag(value))
            known = path in self.keys or path in self._sections
            if not prefix and name in keys.WRITTEN_BY_TRL:
                self.say(IDLE, spelt, "DeepSpeed does not read a name with dots either")
            elif not known or "." in str(name):
                self._unknown(path, spelt)
            elif value is None or (word(value) == "none" and not path.endswith("device")):
                self.say(HONOURED, spelt, "null, so the default")
            elif path in self.keys:
                self._take(path, spelt, value)
            elif isinstance(value, Mapping):
                self._read(path + ".", value, spelt + ".")
            else:
                self.say(REFUSED, spelt, f"is {shown(value)}, but must be a section: {{...}}")

    def _parse(self, path: str, spelt: str, value: Any) -> Any:
        if word(value) == AUTO:
            return AUTO
        if ".cpu_offload" in spelt and path.endswith("device"):
            return "cpu" if flag(value) else "none"
        if spelt == "fp32_allreduce":
            return "float32" if flag(value) else AUTO
        return self.keys[path].parse(value)

    def _take(self, path: str, spelt: str, given: Any) -> None:
        key = self.keys[path]
        try:
            value = self._parse(path, spelt, given)
        except ValueError as error:
            hint = " (a template that was not filled in?)" if "${" in str(given) else ""
            return self.say(REFUSED, spelt, f"is {shown(given)}{hint}, but must be {error}")
        on = _is_on(value) if key.parse is anything else value not in (key.default, AUTO)
        if key.refusal and on:
            return self.say(REFUSED, spelt, key.refusal)
        if key.idle or key.refusal:
            if key.loud and on:
                return self.say(WARNING, spelt, f"has no effect: {key.idle}")
            for leaf in _leaves(spelt, given):
                self.say(IDLE, leaf, key.idle or "it is switched off")
        elif self.values.get(path, value) != value:
            self.say(REFUSED, spelt, f"contradicts {self._spelt[path]}")
        else:
            self.values[path], self._spelt[path] = value, spelt
            renamed = f", as {path}" if path != spelt else ""
            self.findings.append(Finding(HONOURED, spelt, shown(value) + renamed))
        return None

    def _unknown(self, path: str, spelt: str) -> None:
        prefix, _, name = path.rpartition(".")
        known = [*self.keys, *sorted(self._sections), *keys.RENAMED]
        beside = {p.rpartition(".")[2]: p for p in known if p.rpartition(".")[0] == prefix}
        near = difflib.get_close_matches(name.lower(), beside, n=1, cutoff=0.8)
        elsewhere = sorted((p for p in known if p.rpartition(".")[2] == name), key=len)
        if name == "max_grad_norm":
            elsewhere = ["gradient_clipping"]
        if name.startswith(("_", "#", "//")) or name.lower() in ("comment", "comments"):
            return self.say(IDLE, spelt, "a comment")
        advice = ""
        if near and beside[near[0]] != path:
            advice = f". Did you mean {beside[near[0]]}?"
        elif elsewhere:
            advice = f". It belongs at {elsewhere[0]}" + (", in sections" * (path in known))
        exact = bool(near) and (path.startswith(_EXACT) or beside[near[0]] == ZERO + "stage")
        exact |= path.startswith(ZERO) and not near and name in _MATHEMATICS
        if exact or ".params." in path or path.startswith("optimizer."):
            return self.say(REFUSED, spelt, f"is not a known key{advice}")
        return self.say(WARNING, spelt, f"is not a known key, and is ignored{advice}")
