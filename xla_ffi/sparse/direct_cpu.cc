#include "sparse/direct.inl"
