"""Convex hulls and boxes, their overlaps, non-maximum suppression, and matching.

A point is (x, y). A set of 1 to 32 points stands for its convex hull, so order and repeats do not
matter. A rotated box is (cx, cy, w, h, angle), with the angle in radians from +x towards +y.
kinds.py lists the other boxes. Coordinates may be float32, bfloat16, float16 or float64.
"""
