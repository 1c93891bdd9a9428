"""A UNet with a deformable last layer learns to denoise raw photographs."""
