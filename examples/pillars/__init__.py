"""A small PointPillars."""
