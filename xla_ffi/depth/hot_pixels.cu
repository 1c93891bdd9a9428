#include "depth/hot_pixels.inl"
