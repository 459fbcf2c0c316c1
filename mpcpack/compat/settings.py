"""Lays settings over CrypTen's config, for `cfg.load_config` and a job's `config=` alike."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

Setting = tuple[tuple[Any, ...], Any]  # the keys that lead to it, and its value


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def settings_in(
    changes: Any, config: dict[Any, Any], source: str, section: tuple[str, ...] = ()
) -> Iterator[Setting]:
    """What nested or dotted `changes` set. A section that `config` lacks is one setting."""
    if changes is None:  # empty, or commented out
        return
    if not isinstance(changes, Mapping):
        place = f"{'.'.join(section)!r} in {source}" if section else source
        example = next(flatten(config))[0]
        raise ValueError(f"{place} must hold settings such as '{example}: ...', not {changes!r}")
    for key, value in changes.items():
        name, dot, rest = str(key).partition(".")
        if isinstance(config.get(name), dict):
            inner = {rest: value} if dot else value
            yield from settings_in(inner, config[name], source, (*section, name))
        else:
            yield (*section, key), value


def misspelling(keys: tuple[Any, ...], config: dict[Any, Any]) -> str | None:
    """The setting or section that was meant, if `keys` is not one but looks like one."""
    *section, key = keys
    for name in section:
        config = config[name]
    name = str(key).partition(".")[0]
    close = [] if name in config else get_close_matches(name, map(str, config), n=1, cutoff=0.85)
    return ".".join([*section, *close]) if close else None


def overlaid(config: dict[Any, Any], keys: tuple[Any, ...], value: Any) -> dict[Any, Any]:
    key, rest = keys[0], keys[1:]
    return {**config, key: overlaid(config.get(key, {}), rest, value) if rest else value}
