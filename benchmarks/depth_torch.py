"""The depth cases in eager PyTorch, channels first, with no matrix product for each pixel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks.case import Arrays, Tensor, TorchContender


def _tensor(array: jax.Array, *, channels_first: bool = False) -> Tensor:
    import torch

    if array.dtype.kind in "iu":
        return torch.from_numpy(np.array(array, np.int64))
    tensor = torch.from_numpy(np.array(array, np.float32)).to(getattr(torch, array.dtype.name))
    return tensor.movedim(-1, 1).contiguous() if channels_first else tensor


def _photometric(x: Tensor, y: Tensor) -> Tensor:
    from torch.nn import functional

    mean = functools.partial(functional.avg_pool2d, kernel_size=3, stride=1)
    a, b = (functional.pad(image, (1, 1, 1, 1), "reflect") for image in (x, y))
    mean_a, mean_b = mean(a), mean(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    top = (2 * product + 1e-4) * (2 * (mean(a * b) - product) + 9e-4)
    ssim = top / ((squares + 1e-4) * (mean(a * a + b * b) - squares + 9e-4))
    return (0.85 * ((1 - ssim) / 2).clamp(0, 1) + 0.15 * (x - y).abs()).mean(1)


def _smoothness(disparity: Tensor, image: Tensor) -> Tensor:
    disparity = disparity / (disparity.mean((1, 2), keepdim=True) + 1e-7)
    return sum(
        (disparity.diff(dim=axis).abs() * (-image.diff(dim=axis).abs().mean(1)).exp()).mean((1, 2))
        for axis in (-1, -2)
    )


def _warp(source: Tensor, disparity: Tensor, pose: Tensor, intrinsics: Tensor) -> Tensor:
    import torch

    height, width = disparity.shape[1:]
    seen = intrinsics @ pose[:, :3]
    a = (seen[..., :3] @ torch.linalg.inv_ex(intrinsics)[0])[..., None, None]
    row, column = (torch.arange(n, device=source.device) for n in (height, width))
    q = a[:, :, 0] * column + a[:, :, 1] * row[:, None] + a[:, :, 2]
    q = q + seen[..., 3, None, None] * (0.01 + 9.99 * disparity[:, None])
    grid = torch.stack([q[:, 0] * (2 / (width - 1)), q[:, 1] * (2 / (height - 1))], -1)
    return torch.nn.functional.grid_sample(
        source, grid / q[:, 2, ..., None] - 1, padding_mode="border", align_corners=True
    )


def warping(arrays: Arrays) -> TorchContender:
    maps, views = len(arrays["disparities"]), len(arrays["sources"])

    def loss(*tensors: Tensor) -> Tensor:
        import torch

        disparities, intrinsics = tensors[:maps], tensors[-1]
        poses, sources, target = (
            tensors[maps : maps + views],
            tensors[maps + views : -2],
            tensors[-2],
        )
        if maps == 1:
            return _photometric(
                _warp(sources[0], disparities[0], poses[0], intrinsics), target
            ).mean()
        resize = functools.partial(torch.nn.functional.interpolate, mode="bilinear")
        unwarped, total = [_photometric(source, target) for source in sources], 0
        for k, disparity in enumerate(disparities):
            full = resize(disparity[:, None], target.shape[2:])[:, 0]
            errors = [
                _photometric(_warp(source, full, pose, intrinsics), target)
                for source, pose in zip(sources, poses, strict=True)
            ]
            total += torch.stack(unwarped + errors).min(0).values.mean()
            total += (
                0.001 / 2**k * _smoothness(disparity, resize(target, disparity.shape[1:])).mean()
            )
        return total / maps

    def build() -> tuple[Callable[..., Tensor], list[Tensor]]:
        images = [
            _tensor(image, channels_first=True) for image in (*arrays["sources"], arrays["target"])
        ]
        return loss, [
            *map(_tensor, arrays["disparities"] + arrays["poses"]),
            *images,
            _tensor(arrays["intrinsics"]),
        ]

    return TorchContender(build, constants=views + 2)


def entropy(arrays: Arrays) -> TorchContender:
    def build() -> tuple[Callable[..., Tensor], list[Tensor]]:
        from torch.nn import functional

        logits = _tensor(arrays["logits"], channels_first=True)
        tensors = [
            logits,
            _tensor(arrays["labels"]),
            _tensor(arrays["class_weights"]).to(logits.dtype),
        ]
        return functools.partial(functional.cross_entropy, ignore_index=255), tensors

    return TorchContender(build, constants=2)


def sampling(arrays: Arrays, options: dict[str, Any]) -> TorchContender:
    def build() -> tuple[Callable[..., Tensor], list[Tensor]]:
        from torch.nn import functional

        return functools.partial(functional.grid_sample, **options), [
            _tensor(arrays["x"], channels_first=True),
            _tensor(arrays["grid"]),
        ]

    return TorchContender(build)


def image_loss(op: str, arrays: Arrays) -> TorchContender:
    function = _photometric if op == "photometric_loss" else _smoothness
    return TorchContender(
        lambda: (function, [_tensor(a, channels_first=a.ndim == 4) for a in arrays.values()]),
        constants=1,
    )
