"""Input for the demo."""

import cv2

from examples.denoise import photos


def save_small_photographs(folder):
    """Two, since the demo holds one out. Denoising it at full size is most of a short run."""
    folder.mkdir(exist_ok=True)
    for path in photos.bundled_files()[:2]:
        small = cv2.resize(cv2.imread(str(path)), (128, 128), interpolation=cv2.INTER_AREA)
        cv2.imwrite(str(folder / f"{path.stem}.png"), small)
