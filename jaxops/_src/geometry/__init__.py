"""Convex hulls, rotated boxes, their overlaps, and non-maximum suppression.

A point is (x, y). A set of 1 to 32 points stands for its convex hull, so order and repeats do not
matter. A box is (cx, cy, w, h, angle), with the angle in radians from +x towards +y. Coordinates
may be float32, bfloat16, float16 or float64. Results and gradients repeat bit for bit.
"""
