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


def _picture_path(text: str) -> Path:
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


def _could_replace(picture: Path, given: Path) -> bool:
    """Whether `given` is the picture, or has the name of a result beside it."""
    picture, given = picture.resolve(), given.resolve()
    has_ending = len(given.suffixes) > len(picture.suffixes)
    is_beside = given.parent == picture.parent and given.name.startswith(f"{picture.stem}.")
    return given == picture or (is_beside and has_ending)


def _input_paths(options: argparse.Namespace) -> list[Path]:
    """Those of every option but --output, also where one takes several."""
    values = jax.tree.leaves({**vars(options), "output": None})
    return [value for value in values if isinstance(value, Path)]


def parse_with_output(parser: argparse.ArgumentParser, picture: str) -> argparse.Namespace:
    """Adds the option --output, and stops if that could replace a file that another one names."""
    parser.add_argument(
        "--output", type=_picture_path, default=picture, help="the picture; results go beside it"
    )
    options = parser.parse_args()
    for path in _input_paths(options):
        if _could_replace(options.output, path):
            parser.error(f"the results could replace {path}. Choose another name with --output.")
    return options


def read_or_stop(read: Callable[..., Content], path: Path, *options: object) -> Content:
    """Calls a reader, and turns its refusal into a message that names the file."""
    try:
        return read(path, *options)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {path}: {error}")


def print_backend() -> None:
    device = jax.devices()[0]
    print("Back end:", "CPU" if device.platform == "cpu" else f"CUDA, on {device.device_kind}")
