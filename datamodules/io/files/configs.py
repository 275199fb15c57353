"""Finds and reads YAML configs."""

import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from datamodules.errors import DataError, gist
from datamodules.io.urls import is_url


def find_config(name: str, *, may_be_data: bool = True) -> Path | None:
    """The file of that name, or else the bundled one: `dpo`, `dpo.yaml` or `configs/dpo.yaml`."""
    package = Path(__file__).parents[2]
    bundled = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    is_yaml = name.lower().endswith((".yaml", ".yml"))
    if is_url(name) and name.partition("?")[0].lower().endswith((".yaml", ".yml")):
        raise DataError("A config must be on a disk. Download it; the paths in it may be URLs.")
    if (os.path.exists if may_be_data else os.path.isfile)(os.path.expanduser(name)):
        return Path(name).expanduser() if is_yaml else None
    choices = {path.stem: path for path in sorted(bundled.rglob("*.yaml"))}
    short = name.removeprefix("configs/").removeprefix("data/").removesuffix(".yaml")
    if is_yaml and short not in choices:
        raise DataError(f"There is no config {name}. The bundled ones are {', '.join(choices)}.")
    return choices.get(short)


def read_config(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # from bytes, an error would quote a line, secrets and all
            content = yaml.safe_load(file)
    except OSError as error:
        raise DataError(f"Cannot read the config {path}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict):
        raise DataError(f"{path} is not a config: it should hold `name: value` lines.")
    return content


def data_section(path: Path) -> Any:
    """The class_path and init_args in a data config, or in a training config."""
    content = read_config(path)
    if isinstance(content.get("data"), str):
        content = read_config(path := path.parent / content["data"])
    try:
        config = OmegaConf.create(content)
        section = OmegaConf.to_container(config.get("data", config), resolve=True)
    except (OmegaConfBaseException, ValueError) as error:
        raise DataError(f"{path}: {gist(error)}. It needs class_path and init_args.") from error
    if not isinstance(section, dict) or "class_path" not in section:
        raise DataError(
            f"{path} names no DataModule. Begin it with `class_path: "
            "datamodules.ImageTextDataModule`, and put the options under `init_args:`."
        )
    return section
