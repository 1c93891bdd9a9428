"""The dense CRF on a brain volume, or on the user's volume or photograph."""
