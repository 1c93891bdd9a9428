// Chooses the kernel for a sparse convolution on CUDA.
#include "sparse/conv/dispatch.cuh"
#include "sparse/conv/implicit_gemm.cuh"

namespace jaxops::sparse {

bool convolve(const Device& device, Call& call, const ConvParams& p, const NormOperands& norm) {
  const bool fuses_norm = p.out_channels() <= Epilogue::kMaxNormChannels &&
                          p.outs * byte_width(p.dtype) % sizeof(uint4) == 0 &&
                          norm.residual.aligned(sizeof(uint4));
  if (!suits_tensor_cores(p, {p.x, p.y})) {
    convolve_directly(device, call, p);
    return false;
  }
  ImplicitGemm gemm{};
  const int tap_vectors = ceil_div(p.ins * byte_width(p.dtype), sizeof(uint4));
  dispatch_tensor_core_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    gemm.x = padded_groups<T>(device, call, p.x, int64_t{p.sources} * p.groups, p.ins,
                              tap_vectors * sizeof(uint4) / sizeof(T));
  });
  gemm.row_bytes = p.groups * tap_vectors * sizeof(uint4);
  gemm.tap_vectors = FastDivmod(tap_vectors);
  gemm.groups = FastDivmod(p.groups);
  if (fuses_norm) gemm.norm = norm;
  return (convolve_narrow(device, call, p, gemm) || convolve_wide(device, call, p, gemm)) &&
         fuses_norm;
}

}  // namespace jaxops::sparse
