"""The fully connected CRF, by mean-field inference."""
