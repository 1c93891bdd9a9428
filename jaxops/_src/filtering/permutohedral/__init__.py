"""The permutohedral lattice: building one, and filtering on it."""
