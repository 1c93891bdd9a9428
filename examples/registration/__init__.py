"""Registers one image or volume to another, with a penalty on the bending energy."""
