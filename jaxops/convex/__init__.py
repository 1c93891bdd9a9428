"""Convex geometry for oriented detectors: hulls, overlaps, least rectangles and NMS."""
