"""State dicts, as PyTorch, safetensors or NumPy saved them."""

import importlib.util
from pathlib import Path

import numpy as np
import safetensors.numpy

from examples.readers.decoding import decoding


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        with decoding("a NumPy archive"), np.load(path) as archive:
            return dict(archive)
    if suffix == ".safetensors":
        with decoding("a safetensors file"):
            return safetensors.numpy.load_file(path)
    if importlib.util.find_spec("torch") is None:
        raise ValueError(
            "only PyTorch reads its own files. Install it (the CPU build will do), or pass the "
            "state dict as .safetensors or .npz"
        )
    import torch

    with decoding("a PyTorch state dict"):
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {key: value.float().numpy() for key, value in state.items()}
