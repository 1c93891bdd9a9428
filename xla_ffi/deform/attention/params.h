// Multi-scale deformable attention: the checked arguments, and what each back end provides.
//
// A *row* is one head m of one query q. Its point p has a weight a, and a location (lx, ly) on a
// level of H x W pixels. With b_k the bilinear weights at (lx W - 1/2, ly H - 1/2), and v_k the
// corners of that cell in value[:, m, :],
//   y[row] = sum over p of a * sum over k of b_k v_k.
// With the dot products s_k = <dy[row], v_k>, the gradients are
//   d a = sum of b_k s_k,     d lx = a W * sum of (d b_k / d x) s_k,     d v_k += a b_k dy[row],
// and d ly is like d lx, with H.
#pragma once

#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::deform {

struct AttentionParams {
  int64_t items;
  int pixels, queries, heads, channels, points;
  Batched value;               // (pixels, heads, channels)
  Batched locations, weights;  // (queries, heads, points, 2) and (queries, heads, points)
  Batched mask;                // (pixels), or absent
  Batched levels;              // int32 (points, 3): the first pixel, height and width of each one's
  Batched y;                   // (queries, heads, channels), or backward its cotangent
  Batched d_value;             // in the accumulator's dtype. Each gradient may be absent.
  Batched d_locations, d_weights;

  JAXOPS_HD int64_t rows() const { return int64_t{queries} * heads; }
  JAXOPS_HD int stride() const { return heads * channels; }  // of pixels and of queries
};

// None of these is called without rows.
void attend(const Device& device, const AttentionParams& p);
void point_gradients(const Device& device, const AttentionParams& p);
// Adds to a zeroed d_value.
void scatter_value_gradient(const Device& device, const AttentionParams& p);
// How many terms on one pixel that function usually adds up before they meet the pixel's sum.
int merged_terms(const AttentionParams& p);
// The same function, with the pixels that very many points read summed again in float64.
void scatter_value_gradient_with_resum(const Device& device, const AttentionParams& p, Call& call);

}  // namespace jaxops::deform
