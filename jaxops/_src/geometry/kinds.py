"""The kinds of shape that a geometry argument can hold."""

from typing import NamedTuple


class Kind(NamedTuple):
    axes: int  # of one shape
    last: int  # the size of its last axis
    code: int = -1  # as `ShapeKind` in xla_ffi/geometry/outline.h
    outline_entries: int | None = None  # of a box, in an `OutlineTable`

    @property
    def shape_text(self) -> str:
        return "P, " * (self.axes - 1) + str(self.last)


SETS = Kind(2, 2, code=0)
BOXES = Kind(1, 5, code=1, outline_entries=4)  # (cx, cy, w, h, angle)
BOXES_3D = Kind(1, 7, code=2, outline_entries=5)  # (x, y, z, dx, dy, dz, yaw)
UPRIGHT_BOXES = Kind(1, 4, code=3)  # (x1, y1, x2, y2)
POINTS, POINTS_3D = Kind(1, 2), Kind(1, 3)
