"""Whole networks, built from the layers of the families."""
