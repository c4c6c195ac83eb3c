"""Parsers of single values. Each raises a ValueError that says what it takes."""

import math
import numbers
import os
from collections.abc import Callable
from typing import Any

Parser = Callable[[Any], Any]

AUTO = "auto"
DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), "float32"),
    **dict.fromkeys(("fp16", "float16", "half"), "float16"),
    **dict.fromkeys(("bf16", "bfloat16", "bfp16"), "bfloat16"),
}


def word(value: object) -> str:
    """Hjson takes `True,` for a string, with its comma."""
    return str(value).strip().rstrip(",").strip().lower()


def anything(value: Any) -> Any:
    return value


def flag(value: object) -> bool:
    words = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
    if word(value) not in words:
        raise ValueError("true or false")
    return words[word(value)]


def number(low: float = 0, below: float = math.inf) -> Parser:
    def parse(value: Any) -> float:
        try:
            parsed = float(value if isinstance(value, numbers.Real) else word(value))
        except (ValueError, OverflowError):
            parsed = math.nan
        if isinstance(value, bool) or not math.isfinite(parsed) or not low <= parsed < below:
            limits = f" from {low:g}" if math.isfinite(low) else ""
            raise ValueError(
                f"a number{limits}" + (f", below {below:g}" if below < math.inf else "")
            )
        return parsed

    return parse


def whole(low: int = 0, below: float = math.inf) -> Parser:
    def parse(value: object) -> int:
        if not (parsed := number(low, below)(value)).is_integer():
            raise ValueError("a whole number")
        return int(parsed)

    return parse


def interval(value: object) -> int:
    """Accelerate writes infinity for never, which is zero here."""
    return 0 if word(value) in ("inf", "infinity") else int(whole()(value))


def size(value: object) -> int:
    """0.9 times a hidden size squared is seldom whole."""
    return int(number()(value))


def betas(value: object) -> list[float]:
    if isinstance(value, str):
        value = value.strip("[]() ,").split(",")
    if not isinstance(value, (list, tuple)) or len(value) != 2:
        raise ValueError("two numbers")
    return [number(0, 1)(item) for item in value]


def per_group(value: object) -> float | list[float]:
    if isinstance(value, (list, tuple)):
        return [number()(item) for item in value]
    return float(number()(value))


def choice(*words: str) -> Parser:
    def parse(value: object) -> str:
        if word(value) not in words:
            raise ValueError("one of " + ", ".join(words))
        return word(value)

    return parse


def dtype(value: object) -> str:
    return DTYPES[choice(*DTYPES)(word(value).removeprefix("torch."))]


def text(value: object) -> str:
    if (
        isinstance(value, bool)
        or not isinstance(value, (str, int, os.PathLike))
        or "\0" in str(value)
    ):
        raise ValueError("text")
    return str(value)


def texts(value: object) -> list[str]:
    items = value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(item, str) and item for item in items):
        raise ValueError("a name, or a list of names")
    return list(items)


def flag_or_text(value: object) -> bool | str:
    return flag(value) if word(value) in ("true", "false") else text(value)


def flag_or_auto(value: object) -> bool:
    """The reader has taken "auto" already."""
    try:
        return flag(value)
    except ValueError:
        raise ValueError('true, false or "auto"') from None
