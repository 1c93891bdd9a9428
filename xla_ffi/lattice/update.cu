#include "lattice/update.inl"
