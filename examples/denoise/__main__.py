"""Trains a UNet with a deformable last layer to denoise photographs packed as Bayer planes."""

import argparse
import functools
import sys
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

from examples import writers
from examples.command_line import parse_with_output, positive_int, positive_number, print_backend
from examples.denoise import devices, photos, training
from examples.denoise.unet import LAYERS, PLANES, UNet
from examples.readers.pictures import files_in

_GPU_DEFAULTS = {"crop": 512, "batch": 4, "steps": 1000}
_CPU_DEFAULTS = {"crop": 64, "batch": 1, "steps": 300}
_MAX_HELD_OUT_SIDE = 512


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m examples.denoise", description=__doc__)
    parser.add_argument("--layer", choices=LAYERS, default="DeformConv", help="the last 3x3 layer")
    parser.add_argument("--images", type=Path, metavar="FOLDER", help="instead of scikit-image's")
    parser.add_argument("--white", type=positive_number, help="its value, in pictures of floats")
    for name, default in _GPU_DEFAULTS.items():
        text = f"default: {default} on a GPU, {_CPU_DEFAULTS[name]} on a CPU"
        text += ", for each device" * (name == "batch")
        parser.add_argument(f"--{name}", type=positive_int, help=text)
    devices.add_options(parser)
    options = parse_with_output(parser, "demo.png")
    if options.images and not options.images.is_dir():
        parser.error(f"--images: {options.images} is not a folder")

    devices.connect(parser, options)
    defaults = _CPU_DEFAULTS if jax.default_backend() == "cpu" else _GPU_DEFAULTS
    parser.set_defaults(**defaults | {"batch": defaults["batch"] * jax.device_count()})
    options = parser.parse_args()
    if jax.process_count() > 1 and options.batch % jax.device_count():
        parser.error(f"--batch must be a multiple of the {jax.device_count()} devices")
    return options


def load_photos(folder: Path | None, white: float | None) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the photographs to train on, and the middle of the last one, which is held out."""
    found = photos.read_all(files_in(folder) if folder else photos.bundled_files(), white)
    if len(found) < 2:
        sys.exit(
            f"Found {len(found)} readable images in {folder}; one is held out, so two are needed."
        )
    name, held_out = found.popitem()
    print(f"Training on {len(found)} photographs; {name.name} is held out.")
    top, left = (max(0, size - _MAX_HELD_OUT_SIDE) // 2 for size in held_out.shape[:2])
    middle = held_out[top : top + _MAX_HELD_OUT_SIDE, left : left + _MAX_HELD_OUT_SIDE]
    return list(found.values()), photos.to_float(middle)


def train(model: UNet, images: list[np.ndarray], options: argparse.Namespace) -> UNet:
    """Every device holds the whole model and a part of the batch. XLA sums the gradients."""
    mesh = devices.mesh_for(options.batch)
    print(f"Devices: {mesh.size} of {jax.device_count()}; processes: {jax.process_count()}.")
    graph, state = nnx.split((model, training.optimizer_for(model, options.steps)))
    state = jax.device_put(jax.device_get(state), devices.replicated(mesh))
    training_step = training.jitted_step(graph, devices.replicated(mesh))

    def crop(index: int, number: int) -> np.ndarray:
        # Seeded by its place, so that the run does not depend on the number of devices.
        return photos.random_crop(images, options.crop, np.random.default_rng([index, number]))

    shape, is_quiet = (options.batch, options.crop, options.crop, PLANES), jax.process_index() > 0
    with trange(options.steps, desc="Training", unit="step", disable=is_quiet) as progress:
        for index in progress:
            clean = devices.sharded_batch(mesh, shape, functools.partial(crop, index))
            state, loss = training_step(state, clean, index)
            if index % 10 == 0:
                progress.set_postfix(loss=f"{float(loss):.4f}")
    print(f"Last loss: {float(loss):.6f}")
    return nnx.merge(graph, jax.device_put(jax.device_get(state)))[0]


def save_picture(path: Path, images: dict[str, jax.Array], offsets: dict[str, jax.Array]) -> None:
    count = len(images) + len(offsets)
    figure = Figure(figsize=(4.5 * count, 3.8), layout="constrained")
    panels = iter(figure.subplots(1, count, subplot_kw={"xticks": [], "yticks": []}))
    for (title, image), panel in zip(images.items(), panels, strict=False):
        panel.set_title(title)
        panel.imshow(photos.to_rgb(np.asarray(image[0])))
    for (title, field), panel in zip(offsets.items(), panels, strict=True):
        panel.set_title(f"Mean length of learned {title}")
        figure.colorbar(panel.imshow(np.linalg.norm(field[0], axis=-1).mean(-1)), shrink=0.7)
    figure.savefig(path)


def main() -> None:
    options = parse_options()
    print_backend()
    images, held_out = load_photos(options.images, options.white)
    print(f"Last layer: {options.layer}; batches of {options.batch} crops, {options.crop} a side.")

    clean = jax.numpy.asarray(held_out[None])
    noisy = training.add_noise(clean, jax.random.key(0))
    model, denoise = nnx.jit(lambda: UNet(options.layer, nnx.Rngs(0)))(), nnx.jit(UNet.__call__)
    noisy_psnr = training.psnr(noisy, clean)
    print(f"PSNR of the noisy input: {noisy_psnr:.2f} dB")
    print(f"PSNR before training: {training.psnr(denoise(model, noisy), clean):.2f} dB")
    model = train(model, images, options)
    result = denoise(model, noisy)
    result_psnr = training.psnr(result, clean)
    print(f"PSNR after training: {result_psnr:.2f} dB")
    if jax.process_index() > 0:
        return

    panels = {f"Input, {noisy_psnr:.1f} dB": noisy, f"Result, {result_psnr:.1f} dB": result}
    save_picture(options.output, {**panels, "Truth": clean}, nnx.jit(UNet.offsets)(model, noisy))
    denoised = writers.as_dtype(65535 * photos.to_rgb(np.asarray(result[0])), np.dtype(np.uint16))
    print(
        f"Saved {options.output} and {writers.write_picture(options.output, 'denoised', denoised)}"
    )


if __name__ == "__main__":
    main()
