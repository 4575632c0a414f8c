"""Sizes, times and rates as people type and read them."""

import math
import re
from typing import NamedTuple

_QUANTITY = re.compile(r"\s*(\d{1,30}(?:\.\d*)?|\.\d+)\s*([a-z%]*)\s*", re.ASCII)
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: 1024**power
    for power, letter in enumerate("kmgtp", 1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {"": 1.0, "ms": 0.001} | {
    name: seconds
    for names, seconds in [
        ("s sec secs second seconds", 1.0),
        ("m min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
        ("d day days", 86400.0),
        ("w week weeks", 604800.0),
    ]
    for name in names.split()
}
_MAX_BYTES = 1024**6


class Size(NamedTuple):
    """A number of bytes, or a share of a disk."""

    fixed: int = 0
    share: float = 0.0

    def of(self, disk_bytes: int) -> int:
        return self.fixed + int(self.share * disk_bytes)

    def __str__(self) -> str:
        if self.share or not self.fixed:
            return f"{100 * self.share:g}%"
        power = min((self.fixed.bit_length() - 1) // 10, 5)
        return f"{self.fixed / 1024**power:g}{'BKMGTP'[power]}"


def _split(text: str) -> tuple[float, str]:
    match = _QUANTITY.fullmatch(text.lower())
    return (float(match[1]), match[2]) if match else (0, "?")


def parse_size(text: str) -> Size:
    number, unit = _split(text)
    if unit == "%" and number <= 100:
        return Size(share=number / 100)
    if unit in _BYTES and number * _BYTES[unit] <= _MAX_BYTES:
        return Size(int(number * _BYTES[unit]))
    raise ValueError(f"{text!r} is not a size such as 50G, 1.5T or 80% (at most 1024P or 100%)")


def parse_seconds(text: str) -> float:
    if text.strip().lower() in ("inf", "infinite", "infinity"):
        return math.inf
    number, unit = _split(text)
    if unit not in _SECONDS:
        raise ValueError(f"{text!r} is not a time such as 30, 30s, 5m, 2h, 7d or inf")
    return number * _SECONDS[unit]


def parse_rate(text: str) -> int:
    number, unit = _split(text.strip().lower().removesuffix("/s"))
    if unit not in _BYTES or number * _BYTES[unit] < 1024:
        raise ValueError(f"{text!r} is not a rate in bytes such as 50M or 50MB/s (at least 1K)")
    return int(number * _BYTES[unit])


def size_to_type(count: int) -> str:
    """Rounded up to two or three digits, for a flag."""
    unit, letter = next((1024**p, x) for p, x in enumerate("MGTP", 2) if count < 1024**p * 1000)
    steps = 10 if count < 10 * unit and letter != "M" else 1
    return f"{math.ceil(count * steps / unit) / steps:g}{letter}"


def show_size(count: float) -> str:
    if count < 1024:
        return f"{count:.0f} B"
    power = min(int(math.log2(count)) // 10, 5)
    return f"{count / 1024**power:.1f} {'KMGTP'[power - 1]}iB"
