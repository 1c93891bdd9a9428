"""What all families share. Nothing here is public."""
