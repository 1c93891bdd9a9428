"""Reading images and volumes at arbitrary points."""
