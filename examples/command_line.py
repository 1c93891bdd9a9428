"""What the examples' command lines share."""

import argparse
import math
from pathlib import Path

import jax
from matplotlib.figure import Figure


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


def backend_name() -> str:
    device = jax.devices()[0]
    return "CPU" if device.platform == "cpu" else f"CUDA, on {device.device_kind}"
