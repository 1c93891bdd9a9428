// The one computation behind every deformable op, and its checked arguments.
//
// Each tap of each output pixel takes a sample of x, channel by channel: bilinear if there are
// offsets, else the tap's own pixel, and times the mask if there is one. Weighting says what
// becomes of the samples.
#pragma once

#include "core/ffi/batched.h"
#include "core/ffi/call.h"
#include "core/ffi/device.h"

namespace jaxops::deform {

enum class Weighting {
  kUnit,     // summed as they are
  kFixed,    // summed with one weight for each tap and channel
  kScope,    // summed with weights interpolated in a scope, at the kernel offsets
  kColumns,  // written out one by one, for a matrix product
};

// The window along one image axis.
struct Axis {
  int size, out_size, taps, stride, dilation, padding;
  int scope;  // the kernel array's extent

  JAXOPS_HD int position(int out, int tap) const { return out * stride - padding + tap * dilation; }
};

// Shapes are those of one item. K is `taps`, and P is `pixels`.
struct Problem {
  Weighting weighting;
  int64_t items;
  Axis rows, cols;
  Divisor tap_row;  // divides by cols.taps
  int taps, channels;
  int offset_groups, scope_groups;
  Divisor offset_width, scope_width;  // channels in such a group
  Divisor column_width;               // channels in a feature group; all of them unless kColumns
  int run;         // the longest runs of channels that no boundary between groups cuts
  int64_t pixels;  // output pixels that the call covers, in row-major order from `start`

  Batched x;               // (H, W, C)
  Batched offsets;         // (OH, OW, offset_groups * K * 2), or absent
  Batched mask;            // (OH, OW, offset_groups * K), or absent
  Batched kernel_offsets;  // (OH, OW, scope_groups * K * 2) for kScope
  Batched kernel;          // (rows.scope, cols.scope, C) for kFixed and kScope
  Batched start;           // int32 scalar for kColumns; otherwise the call covers every pixel
  DType side_dtype;  // of the offsets, the mask and the kernel offsets if they agree, or kOther

  // The output is (P, C), or for kColumns (P, C / column_width, K, column_width).
  JAXOPS_HD int64_t out_pixel_stride() const {
    return weighting == Weighting::kColumns ? int64_t{taps} * channels : channels;
  }
  JAXOPS_HD int64_t out_channel_offset(int channel) const {
    if (weighting != Weighting::kColumns) return channel;
    return int64_t{column_width.divide(channel)} * (taps - 1) * column_width.value() + channel;
  }

  int64_t kernel_size() const { return int64_t{rows.scope} * cols.scope * channels; }

  JAXOPS_HD int64_t first_pixel(int64_t item) const {
    if (!start) return 0;
    const int64_t last = int64_t{rows.out_size} * cols.out_size - pixels;
    const int64_t wanted = *start.item<const int32_t>(item);
    return wanted < 0 ? 0 : wanted > last ? last : wanted;
  }
};

// What a backward call reads and writes. A result that nobody asked for is absent. Gradients have
// the accumulator's dtype; those of the offsets and the mask cover the call's P pixels.
struct Gradients {
  Batched d_out;        // the cotangent, shaped like the output
  Batched d_x;          // added to
  int64_t stale_bytes;  // of d_x: none, or all. `other_gradients` zeroes them
  Batched d_offsets, d_mask, d_kernel_offsets;
  Batched d_kernel;       // added to, by all the items that share it
  int64_t kernel_items;   // how many kernels d_kernel holds
  Batched clean_columns;  // kColumns: the columns again, with 0 for poisoned taps

  // How many partial sums of each kernel the scratch has room for, in float64: see calls.py.
  int64_t sums_per_kernel() const {
    return kernel_items && kernel_items < 64 ? 64 / kernel_items : 1;
  }

  bool has_others() const {
    return d_offsets || d_mask || d_kernel_offsets || d_kernel || clean_columns;
  }
};

// Samples as for kColumns and multiplies by the kernel, (G, F / G, K, C / G), on tensor cores; y is
// (OH, OW, F). Only CUDA has it, for whole 16-byte vectors of channels and features.
void fused_dense_forward(const Device& device, const Problem& problem, int group_features,
                         const Batched& y);

// Its gradients. Here the kernel and d_kernel are (K, C / G, G, F / G), and d_out is like y.
void fused_dense_scatter(const Device& device, const Problem& problem, int group_features,
                         const Gradients& gradients);
void fused_dense_kernel_gradient(const Device& device, const Problem& problem, int group_features,
                                 const Gradients& gradients);

// Each back end defines these three. None is called for an empty problem.
void forward(const Device& device, const Problem& problem, const Batched& out);
void input_gradient(const Device& device, const Problem& problem, const Gradients& gradients);
void other_gradients(const Device& device, const Problem& problem, const Gradients& gradients,
                     Call& call);

// `input_gradient` for a float32 d_x: see core/parallel/float64_resum.h.
void input_gradient_with_long_sums(const Device& device, const Problem& p, const Gradients& g,
                                   Call& call);

}  // namespace jaxops::deform
