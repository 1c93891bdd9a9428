"""A MinkUNet segments a point cloud."""
