#include "convex/itemwise.inl"
