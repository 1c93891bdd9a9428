#include "deform/hot_pixels.inl"
