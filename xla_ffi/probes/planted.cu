#include "probes/planted.inl"
