"""What every family of ops builds on."""

from jaxops._src.core import lowering

lowering.register()
