"""Turns the many exceptions of the decoding libraries into one."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def decoding(kind: str) -> Iterator[None]:
    """Put only the library's call inside. On a damaged file, they raise nearly anything."""
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:
        raise ValueError(f"it is damaged, or is not {kind} ({error})") from error
