"""Losses for segmentation and for self-supervised depth."""
