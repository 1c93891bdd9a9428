"""What every family of ops builds on."""
