"""Finds the model and the dummy input that `mpcpack convert` names."""

import importlib
import os
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_model

from mpcpack.errors import ConversionError, explaining


def _dummy(description: str) -> torch.Tensor:
    sizes, _, name = description.partition(":")
    dtype = getattr(torch, name or "float32", None)
    if not re.fullmatch(r"[1-9]\d*([,x][1-9]\d*)*", sizes) or not isinstance(dtype, torch.dtype):
        raise ConversionError(
            f"Cannot read the input {description!r}. Write it like 1,3,224,224 or 1,16:int64."
        )
    return torch.ones([int(size) for size in re.split("[,x]", sizes)], dtype=dtype)


def _torch_model(home: str, name: str) -> torch.nn.Module:
    is_file = home.endswith(".py")
    if is_file and not os.path.isfile(home):
        raise FileNotFoundError(f"{home} does not exist.")
    sys.path.insert(0, os.path.dirname(os.path.abspath(home)) if is_file else os.getcwd())
    try:
        names = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
        model = names.get(name)
        if callable(model) and not isinstance(model, torch.nn.Module):
            model = model()
    except Exception as error:  # the user's own code
        raise ConversionError(
            f"Cannot load {home}:{name}. {type(error).__name__}: {error}"
        ) from error
    if not isinstance(model, torch.nn.Module):
        raise ConversionError(
            f"{home} has no torch module, or class or function that makes one, called {name!r}."
        )
    return model


def _load_weights(model: torch.nn.Module, path: Path) -> None:
    with explaining(f"Cannot load {path} as the model's state dict. ", Exception, ConversionError):
        if path.suffix == ".safetensors":
            load_model(model, path)
        else:
            model.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))


def find_model(source: str, inputs: Sequence[str], weights: Path | None) -> tuple[Any, Any]:
    """The arguments for `convert`. A torch model is put in evaluation mode."""
    home, colon, name = source.rpartition(":")
    if os.path.exists(source) or not colon:
        if source.endswith(".py"):
            raise ConversionError(f"Name the model in that file, as in {source}:Net.")
        if inputs or weights:
            raise ConversionError("--input and --weights are for torch models; ONNX holds both.")
        return source, None
    if not inputs:
        raise ConversionError("A torch model needs the shape of each input, as in --input 1,784.")
    dummy_input = tuple(map(_dummy, inputs))
    model = _torch_model(home, name)
    if weights:
        _load_weights(model, weights)
    return model.eval(), dummy_input
