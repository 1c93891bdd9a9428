"""Multi-scale deformable attention, and its layers."""
