// The operands of tensor cores: their types, their rounding, and their tiles in shared memory.
//
// A row of a tile is 128 bytes, in eight 16-byte vectors. float operands are multiplied as TF32.
#pragma once

#include <cute/arch/mma_sm80.hpp>
#include <cute/numeric/numeric_types.hpp>

#include "core/cuda/async_copy.cuh"
#include "core/cuda/vector_access.cuh"

namespace jaxops {

constexpr int kTileRowVectors = 8, kTileRowBytes = kTileRowVectors * sizeof(uint4);
constexpr int kTileAlignment = 1024;  // bytes: the period of the swizzle

// A team is the four warps that share a wgmma.
constexpr int kTeamWarps = 4, kTeamThreads = 128, kWarpRows = 16,
              kTeamRows = kTeamWarps * kWarpRows;

template <typename T, typename ForFloat, typename ForFloat16, typename ForBFloat16>
using ByElement =
    std::conditional_t<std::is_same_v<T, float>, ForFloat,
                       std::conditional_t<std::is_same_v<T, Float16>, ForFloat16, ForBFloat16>>;

template <typename T>
using TileElement = ByElement<T, cute::tfloat32_t, cute::half_t, cute::bfloat16_t>;

// A warp's product of 16 by 8 sums, over 32 bytes.
template <typename T>
using WarpAtom =
    ByElement<T, cute::SM80_16x8x8_F32TF32TF32F32_TN, cute::SM80_16x8x16_F32F16F16F32_TN,
              cute::SM80_16x8x16_F32BF16BF16F32_TN>;

template <typename T>
__device__ __forceinline__ void add_warp_product(float* sums, const uint32_t (&a)[4], uint32_t b0,
                                                 uint32_t b1) {
  WarpAtom<T>::fma(sums[0], sums[1], sums[2], sums[3], a[0], a[1], a[2], a[3], b0, b1, sums[0],
                   sums[1], sums[2], sums[3]);
}

// The place of a vector in a tile: wgmma's 128-byte swizzle, which also avoids bank conflicts.
JAXOPS_HD int tile_vector(int row, int vector) {
  return row * kTileRowVectors + (vector ^ (row & 7));
}

// The first place for a tile in `memory`, which is shared.
__device__ __forceinline__ char* aligned_for_tiles(char* memory) {
  return memory + -static_cast<unsigned>(__cvta_generic_to_shared(memory)) % kTileAlignment;
}

// Each lane names a vector. Word i is then word `lane % 4` of that of lane `8 i + lane / 4`.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], SharedAddress vector) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(vector)
               : "memory");
}

// How wgmma finds a tile, from one of its vectors on. A transposed operand that is wider than a row
// continues in other tiles, `spacing` bytes apart.
__device__ __forceinline__ uint64_t tile_descriptor(SharedAddress tile, int vector,
                                                    int spacing = sizeof(uint4)) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t{kTileAlignment / 16} << 32 |
         (tile % (1 << 18) / 16 + (vector + (spacing / 16 << 16)));
}

// Keeps the compiler from moving any use of sums past the start or the end of a wgmma.
template <int N>
__device__ __forceinline__ void fence_sums(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// Goes between a thread's writes to tiles and the barrier after which wgmma reads them. It waits
// for the thread's loads too, so those of a later step should come after it.
__device__ __forceinline__ void publish_tiles() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// Rounds a word of T for the tensor cores, which would truncate a float and so bias sums.
template <typename T>
JAXOPS_HD uint32_t tile_word(uint32_t bits) {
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

// Rounds values to a vector of a tile.
template <typename T, int N>
__device__ __forceinline__ uint4 tile_bits(const Pack<float, N>& values) {
  const uint4 bits = narrow_bits<T>(values);
  return {tile_word<T>(bits.x), tile_word<T>(bits.y), tile_word<T>(bits.z), tile_word<T>(bits.w)};
}

}  // namespace jaxops
