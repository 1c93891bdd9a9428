// Lets one portable wheel use wide vector instructions on the processors that have them.
#pragma once

namespace jaxops {

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__AVX2__)
template <typename Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(const Body& body) {
  body();
}

// Runs `body`, with all that it calls inlined and compiled for AVX2 if this processor has it.
template <typename Body>
void with_widest_simd(const Body& body) {
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return run_with_avx2(body);
  body();
}
#else
template <typename Body>
void with_widest_simd(const Body& body) {
  body();
}
#endif

}  // namespace jaxops
