"""Neighbours, sampling and distances of point clouds."""
