"""Stores this version's exports and checkpoints, beside those of earlier ones, which stay.

Run it on the oldest supported jax, so that every later one can read the files.
"""

import argparse
from pathlib import Path

import jax

from tests import settings
from tests.stored import checkpoints, exports


def main():
    parser = argparse.ArgumentParser("python -m tests.stored", description=__doc__)
    parser.add_argument("version", help="the new folder, such as v2")
    folder = Path(__file__).with_name(parser.parse_args().version)
    if folder.exists():
        parser.error(f"{folder} exists, and released files are never rewritten")
    settings.apply()
    jax.config.update("jax_traceback_in_locations_limit", 0)  # they would name local files
    folder.mkdir()
    exports.write(folder)
    checkpoints.write(folder)


if __name__ == "__main__":
    main()
