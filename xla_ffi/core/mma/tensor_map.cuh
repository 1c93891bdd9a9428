// TMA tensor maps, by which Hopper copies operand tiles straight out of a row-major matrix.
#pragma once

#include <cuda.h>

#include "core/mma/operand_tile.cuh"

namespace jaxops {

// A matrix is cut into *strips* of 128 bytes of columns. A *box* is some rows of some adjacent
// strips, and arrives as one swizzled operand tile for each strip.
struct BoxCorner {
  int row, strip, matrix;
};

struct MatrixStack {
  void* data;  // of 16-bit elements
  uint64_t matrices, rows, strips;
};

inline CUtensorMap tensor_map(const MatrixStack& stack, unsigned box_rows, unsigned box_strips) {
  // The module does not link the driver, so that it imports without one.
  static const auto encode = [] {
    constexpr int kIntroduced = 12000;
    void* function = nullptr;
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kIntroduced,
                                                cudaEnableDefault));
    require(function != nullptr, "the driver cannot make tensor maps");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  constexpr unsigned kStripElements = kTileRowBytes / sizeof(uint16_t);
  const cuuint64_t row_bytes = stack.strips * kTileRowBytes;
  const cuuint64_t sizes[] = {kStripElements, stack.rows, stack.strips, stack.matrices};
  const cuuint64_t strides[] = {row_bytes, kTileRowBytes, stack.rows * row_bytes};
  const cuuint32_t box[] = {kStripElements, box_rows, box_strips, 1}, steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, stack.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "the driver refused a tensor map, with status ", int(status));
  return map;
}

}  // namespace jaxops
