"""The files of a published model, from a folder or from the Hugging Face Hub."""

import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise SystemExit(f'{error}; run `pip install ".[examples]"` in zyxc\'s folder') from None


def file_of(model: str, name: str) -> Path:
    """`model` is a folder if there is one of that name, and otherwise a model on the Hub."""
    if Path(model).is_dir():
        if not (path := Path(model, name)).is_file():
            raise SystemExit(f"there is no {name} in {model}; put the model's published one there")
        return path
    hub = library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(model, name))
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise SystemExit(
            f"{model} is no folder, and the Hub gave no {name} for it ({cause}); "
            "pass a folder that holds the model's files"
        ) from None


def config_of(model: str, assumed: Mapping[str, object] = {}) -> dict[str, Any]:
    """`assumed` has the settings that would change the network, as the example is written for."""
    config: dict[str, Any] = json.loads(file_of(model, "config.json").read_bytes())
    for name, value in assumed.items():
        if (found := config.get(name, value)) != value:
            raise SystemExit(f"{model} has {name} = {found!r}; this example needs {value!r}")
    return config


def tokenizer_of(model: str) -> Any:
    return library("tokenizers").Tokenizer.from_file(str(file_of(model, "tokenizer.json")))
