"""The one reader of settings, for `cfg.load_config` and a job's `config=` alike."""

import os
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Config = dict[str, Any]

CHOICES = {"mpc.engine": ("native", "crypten"), "mpc.provider": ("TTP", "2PC", "TFP")}
# A program's own section may well have these too.
_COMMON_WORDS = ("communicator.verbose", "mpc.protocol", "nn.dpsmpc.protocol")


def _read_yaml(path: str | os.PathLike[str]) -> Any:
    import yaml
    from omegaconf import OmegaConf

    try:
        with open(path, "rb") as stream:  # from bytes, YAML reads any BOM
            return OmegaConf.to_container(OmegaConf.load(stream))
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


@cache
def defaults() -> Config:
    """From CrypTen's file, so that a caller need not import it."""
    spec = find_spec("crypten")
    assert spec is not None and spec.origin is not None
    stock = _read_yaml(Path(spec.origin).parent.parent / "configs/default.yaml")
    return overlaid(stock, {"mpc.engine": "native"})


def flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def overlaid(config: Config, changes: Mapping[str, Any]) -> Config:
    """A copy of the config with these dotted settings."""
    for key, value in changes.items():
        name, dot, rest = key.partition(".")
        config = {**config, name: overlaid(config.get(name) or {}, {rest: value}) if dot else value}
    return config


def _sections(known: Mapping[str, Any]) -> set[str]:
    return {key[:place] for key in known for place, letter in enumerate(key) if letter == "."}


def _meant(key: str, value: Any, known: Mapping[str, Any]) -> str | None:
    """The setting or section that an unknown key was meant to be, if it looks like one."""
    names = {name.casefold(): name for name in (*known, *_sections(known))}
    parts = key.casefold().split(".")
    for name in known:
        is_allowed = name not in CHOICES or str(value).upper() in map(str.upper, CHOICES[name])
        is_telling = name not in _COMMON_WORDS or len(parts) == 1
        if name.endswith(f".{parts[-1]}") and is_allowed and is_telling:
            return name
    for depth in range(len(parts)):
        section = "".join(f"{part}." for part in parts[:depth])
        inside = [name.removeprefix(section) for name in names if name.startswith(section)]
        if ".".join(key.split(".")[: depth + 1]) not in names.values():
            close = get_close_matches(parts[depth], inside, n=1, cutoff=0.7 if depth else 0.85)
            return names[section + close[0]] if close else None
    return None


def _checked(key: str, value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    usual = dict(flatten(defaults())).get(key)
    if key in CHOICES:
        for choice in CHOICES[key]:
            if choice.casefold() == str(value).casefold():
                return choice
        raise ValueError(f"{key} must be {' or '.join(map(repr, CHOICES[key]))}, not {value!r}")
    if isinstance(value, str) and "${" in value:  # OmegaConf fills it in
        return value
    if key.endswith("initial") and not isinstance(value, int | float | None):
        raise ValueError(f"{key} must be a number or null, not {value!r}")
    if usual is not None and type(value) is not type(usual):
        raise ValueError(f"{key} must be of type {type(usual).__name__}, not {value!r}")
    return value


def read_changes(source: Any, config: Config) -> Config:
    """The dotted settings in a YAML file or a mapping, checked against those of `config`.

    Either may add sections of the program's own, and a file single keys too.
    """
    if is_file := isinstance(source, str | os.PathLike):
        place, source = os.fsdecode(source), _read_yaml(source)
    else:
        place = "config"
    known, changes = dict(flatten(config)), {}
    sections = _sections(known)
    if not isinstance(source, Mapping):
        raise ValueError(f"{place} must hold settings such as 'encoder.precision_bits: 20'.")
    for key, value in flatten(source):
        if key in changes:
            raise ValueError(f"{place} sets {key} twice.")
        if key in sections:
            if value:  # and not empty, or commented out
                example = next(name for name in known if name.startswith(f"{key}."))
                raise ValueError(f"{key!r} in {place} must hold settings such as {example}.")
            continue
        if key not in known:
            meant, top = _meant(key, value, known), key.partition(".")[0]
            is_own = is_file or (top not in sections and isinstance(source.get(top), Mapping))
            if meant or not is_own or key.rpartition(".")[0] in known:
                guess = [meant] if meant else get_close_matches(key, known, n=1, cutoff=0)
                raise ValueError(
                    f"{place} sets {key!r}, but CrypTen has no such setting. "
                    f"Did you mean {guess[0]!r}?"
                )
        changes[key] = _checked(key, value) if key in known else value
    return changes
