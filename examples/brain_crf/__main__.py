"""A dense CRF refines a rough segmentation, so that it follows the edges of its image.

Give it a NIfTI volume or a photograph, with rough labels or class probabilities. Without those, it
trains a CRF to refine noisy tissue probabilities on a real brain template.
"""

import argparse
from pathlib import Path

import jax

from examples.brain_crf import rough, template
from examples.command_line import parse_with_output, positive_int, positive_number, print_backend


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.brain_crf", description=__doc__)
    own, trained = (
        parser.add_argument_group("your image"),
        parser.add_argument_group("the template"),
    )
    own.add_argument("--image", type=Path, help="a NIfTI volume or a photograph")
    given = own.add_mutually_exclusive_group()
    given.add_argument("--labels", type=Path, help="NIfTI, or a mask with a colour for each class")
    given.add_argument("--probabilities", type=Path, help="a volume for each class, or a grey mask")
    own.add_argument(
        "--spatial-sigma", type=positive_number, help="in the affine's units, or pixels"
    )
    own.add_argument("--color-sigma", type=positive_number, help="in the image's own units")
    trained.add_argument("--steps", type=positive_int, default=150)
    trained.add_argument(
        "--crop", type=positive_int, help="voxels a side to refine: 64 on a CPU, and all on a GPU"
    )
    options = parse_with_output(parser, "brain.png")
    segmentation = options.labels or options.probabilities
    if bool(options.image) != bool(segmentation):
        parser.error("--image goes together with --labels or --probabilities")

    print_backend()
    if options.image:
        kind = "labels" if options.labels else "probabilities"
        sigmas = options.spatial_sigma, options.color_sigma
        result = rough.refine(options.output, options.image, segmentation, kind, *sigmas)
    else:
        crop = options.crop or (64 if jax.default_backend() == "cpu" else None)
        result = template.train_and_refine(options.output, options.steps, crop)
    print(f"Saved {options.output} and {result}")


if __name__ == "__main__":
    main()
