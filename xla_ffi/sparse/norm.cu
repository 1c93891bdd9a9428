#include "sparse/norm.inl"
