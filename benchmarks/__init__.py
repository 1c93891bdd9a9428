"""Times jaxops beside its peers. Run `python -m benchmarks --help`."""
