#include "sparse/reduce.inl"
