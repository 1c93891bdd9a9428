"""Spares deeply recursive code, such as JAX's tracing, a cost of CPython's frame stack.

CPython keeps its frames in chunks of 16 KiB. It maps a new chunk for a call that does not fit, and
unmaps it on return, so a loop at the end of a chunk does that in every iteration. A frame that is
larger than a chunk gets a chunk of the next power of two, whose rest serves all the calls below it.
"""

_FRAME_WORDS = 2**16  # a frame of 512 KiB in a chunk of 1 MiB


def call_in_large_chunk(function):
    return function()


call_in_large_chunk.__code__ = call_in_large_chunk.__code__.replace(co_stacksize=_FRAME_WORDS)
