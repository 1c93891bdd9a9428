// The one computation behind deformable convolution, deformable kernels and deformable aggregation,
// and its checked arguments.
//
// A *tap* is one position k of the kernel's window, at one output pixel o. It takes a sample of x:
//   sample[o, k, c] = mask[o, k] * bilinear(x[:, :, c], position(o, k) + offsets[o, k]).
// Without offsets it reads the tap's own pixel, and without a mask that is 1. Channels are cut into
// groups, each with its own offsets and mask. `Weighting` says what becomes of the samples. Except
// for im2col,
//   y[o, c] = sum over k of weight[o, k, c] * sample[o, k, c].
//
// The backward pass, with g[o, k, c] = dy[o, c] * weight[o, k, c] as the cotangent of a sample and
// b_j as the bilinear weight of corner j:
//   d_x[corner j, c] += b_j * mask * g[o, k, c]
//   dots_j            = sum over c of g[o, k, c] * x[corner j, c]
//   d_mask[o, k]      = sum over j of b_j * dots_j
//   d_offsets[o, k]   = mask * sum over j of (grad b_j) * dots_j
//   d_weight[o, k, c] = dy[o, c] * sample[o, k, c]
//
// A *volume* has one more axis, its *planes*, before the rows. Its samples are trilinear, over
// eight corners, and "pixel" then means a voxel. It always has offsets, and never a scope.
#pragma once

#include "core/ffi/batched.h"
#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::deform {

enum class Weighting {
  kUnit,    // every weight is 1: deformable aggregation, as in DCNv4
  kFixed,   // a weight for each tap and channel: depthwise deformable convolution
  kScope,   // weights interpolated in a larger kernel, the *scope*: deformable kernels
  kIm2col,  // the samples are written out, as the columns of a GEMM: dense convolution
};

// The window along one image axis.
struct Axis {
  int size, out_size, taps, stride, dilation, padding;
  int scope;  // the kernel array's size, which is `taps` unless there is a scope

  JAXOPS_HD int position(int out, int tap) const { return out * stride - padding + tap * dilation; }
};

// Shapes are those of one item of an image. K is `taps`, and P is `pixels`.
struct ConvParams {
  Weighting weighting;
  int64_t items;
  Axis rows, cols;
  FastDivmod tap_row;  // divides by cols.taps
  int taps, channels;
  int offset_groups, scope_groups;
  FastDivmod offset_width, scope_width;  // channels in such a group
  FastDivmod column_width;               // channels in a feature group; all of them unless kIm2col
  int run;         // channels in a *run*: the most that no boundary between any groups cuts
  int64_t pixels;  // output pixels that the call covers, in row-major order from `start`

  Batched x;               // (H, W, C)
  Batched offsets;         // (OH, OW, offset_groups * K * 2), or absent
  Batched mask;            // (OH, OW, offset_groups * K), or absent
  Batched kernel_offsets;  // (OH, OW, scope_groups * K * 2) for kScope
  Batched kernel;          // (rows.scope, cols.scope, C) for kFixed and kScope
  Batched start;           // int32 scalar for kIm2col; otherwise the call covers every pixel
  DType side_dtype;        // of the offsets, mask and kernel offsets if they agree, or else kOther

  // The output is (P, C), or for kIm2col (P, C / column_width, K, column_width).
  JAXOPS_HD int64_t out_pixel_stride() const {
    return weighting == Weighting::kIm2col ? int64_t{taps} * channels : channels;
  }
  JAXOPS_HD int64_t out_tap_offset(int tap) const {
    return weighting == Weighting::kIm2col ? int64_t{tap} * column_width.value() : 0;
  }
  JAXOPS_HD int64_t out_channel_offset(int channel) const {
    if (weighting != Weighting::kIm2col) return channel;
    return int64_t{column_width.divide(channel)} * (taps - 1) * column_width.value() + channel;
  }

  int64_t kernel_size() const { return int64_t{rows.scope} * cols.scope * channels; }

  JAXOPS_HD int64_t first_pixel(int64_t item, int out_planes = 1) const {
    if (!start) return 0;
    const int64_t last = int64_t{rows.out_size} * cols.out_size * out_planes - pixels;
    const int64_t wanted = *start.item<const int32_t>(item);
    return wanted < 0 ? 0 : wanted > last ? last : wanted;
  }

  static constexpr int kAxes = 2;
  // One size of each axis, such as &Axis::out_size, and then `last`.
  Shape shape_of(int Axis::* size, int64_t last) const { return {rows.*size, cols.*size, last}; }
};

struct VolumeParams : ConvParams {
  Axis planes;
  FastDivmod tap_plane;  // divides by rows.taps

  int64_t kernel_size() const { return int64_t{taps} * channels; }
  JAXOPS_HD int64_t first_pixel(int64_t item) const {
    return ConvParams::first_pixel(item, planes.out_size);
  }

  static constexpr int kAxes = 3;
  Shape shape_of(int Axis::* size, int64_t last) const {
    return {planes.*size, rows.*size, cols.*size, last};
  }
};

// What a backward call reads and writes. A result that nobody asked for is absent. Gradients have
// the accumulator's dtype; those of the offsets and the mask cover the call's P pixels.
struct ConvGradients {
  Batched d_out;     // the cotangent, shaped like the output
  Batched d_x;       // added to
  bool d_x_is_zero;  // or else it holds the sum of earlier calls
  Batched d_offsets, d_mask, d_kernel_offsets;
  Batched d_kernel;       // added to, by all the items that share it
  int64_t kernel_items;   // how many kernels d_kernel holds
  Batched clean_columns;  // kIm2col: the columns again, with 0 for invalid taps

  // How many partial sums of each kernel's gradient the scratch memory has room for, in float64.
  // jaxops/_src/deform/calls.py has the same number.
  int64_t sums_per_kernel() const {
    return kernel_items && kernel_items < 64 ? 64 / kernel_items : 1;
  }

  bool has_others() const {
    return d_offsets || d_mask || d_kernel_offsets || d_kernel || clean_columns;
  }
};

// The dense convolution as an implicit GEMM: it samples as for kIm2col, and multiplies by the
// kernel, (G, F / G, K, C / G), on tensor cores. y is (OH, OW, F). Only CUDA has it, and only for
// whole 16-byte vectors of channels and features.
template <typename Params>
void fused_dense_forward(const Device& device, const Params& p, int group_features,
                         const Batched& y);

// Its gradients, for images. Here the kernel and d_kernel are (K, C / G, G, F / G), and d_out is
// like y.
void fused_dense_scatter(const Device& device, const ConvParams& p, int group_features,
                         const ConvGradients& g);
void fused_dense_kernel_gradient(const Device& device, const ConvParams& p, int group_features,
                                 const ConvGradients& g);

// Each back end defines these three. `other_gradients` computes all but d_x. None is called for an
// empty problem.
void forward(const Device& device, const ConvParams& p, const Batched& out);
void input_gradient(const Device& device, const ConvParams& p, const ConvGradients& g);
void other_gradients(const Device& device, const ConvParams& p, const ConvGradients& g, Call& call);

void forward(const Device& device, const VolumeParams& p, const Batched& out);
void input_gradient(const Device& device, const VolumeParams& p, const ConvGradients& g);
void other_gradients(const Device& device, const VolumeParams& p, const ConvGradients& g,
                     Call& call);

// `input_gradient`, with the contended pixels of a float32 d_x summed again
// (core/parallel/float64_resum.h).
template <typename Params>
void input_gradient_with_resum(const Device& device, const Params& p, const ConvGradients& g,
                               Call& call);

}  // namespace jaxops::deform
