// The operands of tensor-core GEMMs: their element types, their rounding, and their tiles in shared
// memory.
//
// A tile is K-major. Each row holds 128 bytes along K, as eight 16-byte vectors, which are permuted
// by the 128-byte swizzle. float operands are multiplied as TF32, and every GEMM accumulates in
// float32.
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <cute/numeric/numeric_types.hpp>

#include "core/cuda/async_copy.cuh"
#include "core/cuda/launch.cuh"
#include "core/cuda/vector_access.cuh"

namespace jaxops {

constexpr int kTileRowVectors = 8, kTileRowBytes = kTileRowVectors * sizeof(uint4);
constexpr int kTileAlignment = 1024;  // bytes: the period of the swizzle

// A warpgroup is the four warps that issue a wgmma together. Each holds 16 of its 64 rows.
constexpr int kWarpgroupWarps = 4, kWarpgroupThreads = 128, kWarpRows = 16,
              kWarpgroupRows = kWarpgroupWarps * kWarpRows;
constexpr int kWarpgroupTileBytes = kWarpgroupRows * kTileRowBytes;

// The launch bound of a kernel that exists only with wgmma. Elsewhere, as in a build for plain
// sm_90, that kernel is empty, and `has_wgmma` sees so from its bound.
__host__ __device__ constexpr int threads_with_wgmma(int threads) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return threads;
#else
  return kWarpSize;
#endif
}

template <typename Kernel>
bool has_wgmma(Kernel kernel) {
  return attributes_of(kernel).maxThreadsPerBlock > kWarpSize;
}

template <typename T, typename ForFloat, typename ForFloat16, typename ForBFloat16>
using ByElement =
    std::conditional_t<std::is_same_v<T, float>, ForFloat,
                       std::conditional_t<std::is_same_v<T, Float16>, ForFloat16, ForBFloat16>>;

template <typename T>
using TileElement = ByElement<T, cute::tfloat32_t, cute::half_t, cute::bfloat16_t>;

// The mma.sync instruction for T: a 16x8 block of accumulators, over 32 bytes of K.
template <typename T>
using WarpAtom =
    ByElement<T, cute::SM80_16x8x8_F32TF32TF32F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN,
              cute::SM80_16x8x16_F32BF16BF16F32_TN>;

template <typename T>
__device__ __forceinline__ void warp_mma(float* accumulators, const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  WarpAtom<T>::fma(accumulators[0], accumulators[1], accumulators[2], accumulators[3], a[0], a[1],
                   a[2], a[3], b0, b1, accumulators[0], accumulators[1], accumulators[2],
                   accumulators[3]);
}

// The index of a row's vector in a tile. This is wgmma's 128-byte swizzle, which also frees
// ldmatrix from bank conflicts.
JAXOPS_HD int swizzled_index(int row, int vector) {
  return row * kTileRowVectors + (vector ^ (row & 7));
}

// The first address in `memory`, which is shared, at which a tile may start.
__device__ __forceinline__ char* aligned_for_tiles(char* memory) {
  return memory + -static_cast<unsigned>(__cvta_generic_to_shared(memory)) % kTileAlignment;
}

// Loads four 8x8 matrices as mma.sync fragments. Each lane names one 16-byte row, and words[i]
// becomes word `lane % 4` of the row that lane `8 i + lane / 4` named.
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&words)[4], SharedAddress vector) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(vector)
               : "memory");
}

// The matrix descriptor by which wgmma finds a tile, from one of its vectors on. Its fields, in
// units of 16 bytes, are the start address, the leading byte offset `spacing`, and the stride
// between groups of eight rows. An MN-major operand that is wider than one tile continues in
// others, `spacing` bytes apart.
__device__ __forceinline__ uint64_t tile_descriptor(SharedAddress tile, int vector,
                                                    int spacing = sizeof(uint4)) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t{kTileAlignment / 16} << 32 |
         (tile % (1 << 18) / 16 + (vector + (spacing / 16 << 16)));
}

// Keeps the compiler from moving any use of the accumulators past the start or the end of a wgmma.
template <int N>
__device__ __forceinline__ void fence_accumulators(float (&accumulators)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(accumulators[i])::"memory");
}

// Makes this thread's writes to tiles visible to wgmma, which reads through the async proxy. It
// goes between the writes and the barrier. It waits for the thread's outstanding loads too, so
// those for a later step should be issued after it.
__device__ __forceinline__ void fence_tile_writes() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Rounds a float to TF32, since the tensor cores would truncate it, which biases sums. A word of
// 16-bit elements is returned as it is.
template <typename T>
JAXOPS_HD uint32_t round_operand(uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) {
#if __CUDA_ARCH__ >= 900  // where this way of breaking ties takes one instruction
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  }
#endif
  return bits;
}

// Converts float values to one 16-byte vector of an operand tile.
template <typename T, int N>
__device__ __forceinline__ uint4 operand_bits(const Vector<float, N>& values) {
  const uint4 bits = narrow_bits<T>(values);
  return {round_operand<T>(bits.x), round_operand<T>(bits.y), round_operand<T>(bits.z),
          round_operand<T>(bits.w)};
}

}  // namespace jaxops
