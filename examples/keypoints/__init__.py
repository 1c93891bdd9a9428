"""ALIKED, a trained keypoint network with deformable convolutions."""
