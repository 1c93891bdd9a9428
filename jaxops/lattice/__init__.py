"""The permutohedral lattice, the dense CRF and the bilateral filter."""
