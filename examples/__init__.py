"""Programs that use jaxops. Run each with `python -m examples.<name>`."""
