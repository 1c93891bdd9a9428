"""What the examples' command lines share."""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
from matplotlib.figure import Figure

Content = TypeVar("Content")


def positive_int(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return float(text)


def picture_path(text: str) -> Path:
    """Refuses a path that could not be written, before the training rather than after."""
    path = Path(text)
    if not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} must be a file in a folder that exists")
    if path.suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
        raise argparse.ArgumentTypeError(f"{path} needs a picture's suffix, such as .png")
    return path


def beside(picture: Path, ending: str) -> Path:
    """Where a result goes: for `cloud.png` and "labels.ply", to `cloud.labels.ply`."""
    return picture.with_name(f"{picture.stem}.{ending}")


def refuse_overwriting(
    parser: argparse.ArgumentParser, picture: Path, *inputs: Path | None
) -> None:
    """Stops if the picture, or a result beside it, could replace one of the user's own files."""
    picture = picture.resolve()
    for path in (given.resolve() for given in inputs if given):
        is_result = path.name.startswith(f"{picture.stem}.") and len(path.suffixes) > len(
            picture.suffixes
        )
        if path == picture or (path.parent == picture.parent and is_result):
            parser.error(f"the results could replace {path}. Choose another name with --output.")


def read_or_stop(read: Callable[..., Content], path: Path, *options: object) -> Content:
    """Calls a reader, and turns its refusal into a message that names the file."""
    try:
        return read(path, *options)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {path}: {error}")


def backend_name() -> str:
    device = jax.devices()[0]
    return "CPU" if device.platform == "cpu" else f"CUDA, on {device.device_kind}"
