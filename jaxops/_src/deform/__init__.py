"""Deformable convolution, deformable kernels and deformable aggregation."""
