"""Edge-preserving filters, and the dense CRF that is built from them.

Arrays are `(B, *S, C)`, and items never interact. Arithmetic is float32, or float64 if either of
the two data arrays is, and the result has the first argument's dtype. On a GPU the ops that use a
lattice add with atomics, so their last bits may differ between runs.

`capacity` limits the vertices of each item's lattice. By default it has room for all that there can
be, and a lower one saves memory. An item that needs more is all NaN, and its `overflow` is true;
`return_overflow=True` gives `(result, overflow)`.
"""
