"""Loading PyTorch state dicts into our layers."""
