// The gradient of the photometric loss on CUDA, parallel over strips and groups of channels.
//
// It recomputes the windows as the forward pass does, and turns each into the affine coefficients
// of math.h. Those are summed across by shuffles and down in registers, so the halo is two pixels
// wide, and there are no atomics.
#include "losses/photometric/strips.cuh"

namespace jaxops::losses {
namespace {

// Computes d_x, and with kBoth also d_y. The launch bounds are the most resident warps that leave a
// lane the registers for its three rows.
template <typename T, int kGroup, bool kBoth, bool kMasked>
__global__ void __launch_bounds__(kWarpSize, kBoth ? 12 : 16)
    photometric_backward_kernel(const __grid_constant__ PhotometricParams p, const Strips strips,
                                const Dissimilarity<Accumulator<T>> measure) {
  using Real = Accumulator<T>;
  using StripColumn = Column<T, kGroup, 2, kMasked>;
  if (grid_item() >= p.items) return;
  int strip = blockIdx.x;
  const int channel = kGroup == 3 ? 0 : strips.groups.divmod(strip) * kGroup;
  const StripColumn own(p, strips, grid_item(), strip);
  const Real* const d_loss = p.d_loss.item<const Real>(grid_item()) + own.column;
  const bool in_image = in_range(own.column, p.width);
  const auto cotangent_at = [&](int row) {
    return in_image && in_range(row, p.height) ? __ldg(d_loss + int64_t{row} * p.width) : 0;
  };
  const Real before = copies_in_previous(own.column), after = copies_in_next(own.column, p.width);
  // Sums a coefficient over the three windows of a row that hold this lane's pixel.
  const auto across = [&](Real k) {
    return k + before * StripColumn::before(k) + after * StripColumn::after(k);
  };
  const auto store = [&](const Batched& gradient, int row, const Vector<Real, kGroup>& values) {
    const bool in_strip = own.top <= row && row < own.bottom;
    T* const line =
        gradient.contiguous_item<T>(grid_item()) + int64_t{row} * p.width * p.channels + channel;
    if constexpr (kGroup == 3) {
      store_coalesced<kWarpSize>(line + int64_t{3} * own.left, values, 2,
                                 in_strip ? min(StripColumn::kInner, p.width - own.left) : 0);
    } else if (in_strip && own.is_inner()) {
      store_vector(line + int64_t{own.column} * p.channels, values);
    }
  };

  // The prologue: fill the pipeline with the two rows above the strip.
  const typename StripColumn::Pixels first[] = {own.load(own.top - 2, channel),
                                                own.load(own.top - 1, channel)};
  auto next = own.load(own.top, channel);
  for (int row = 1; row < kPrefetchRows; ++row) own.prefetch_row(own.top + row, channel);
  Real cotangent_above = 0, cotangent_next = cotangent_at(own.top - 1);
  auto above = StripColumn::sum_across(first[0]), middle = StripColumn::sum_across(first[1]);
  Coefficients<Real> earlier[kGroup] = {}, last[kGroup] = {};
  // The main loop. Each iteration works out the windows centred on `row`, which complete the
  // gradient of the row above.
  JAXOPS_NO_UNROLL
  for (int row = own.top - 1; row <= own.bottom;) {
#pragma unroll
    for (int unrolled = 0; unrolled < kUnrolled; ++unrolled, ++row) {
      const auto below = StripColumn::sum_across(next);
      const Real cotangent = middle.counts ? cotangent_next : 0;
      const typename StripColumn::Windows windows{above, middle, below};
      next = own.load(min(row + 2, own.bottom + 1), channel);
      cotangent_next = cotangent_at(row + 1);
      own.prefetch_row(row + kPrefetchRows + 1, channel);
      if (in_image) prefetch(d_loss + int64_t{min(row + kPrefetchRows, p.height - 1)} * p.width);
      Vector<Real, kGroup> d_x, d_y;
#pragma unroll
      for (int c = 0; c < kGroup; ++c) {
        auto k =
            measure.coefficients(windows.s(c), windows.d(c), windows.window.gain() * cotangent);
        // d_x = d_s + d_d needs only the sum of the two constants, which saves two shuffles. Adding
        // -0
        // compiles to nothing.
        k = {across(kBoth ? k.s_0 : k.s_0 + k.d_0), across(k.s_1), kBoth ? across(k.d_0) : -Real{0},
             across(k.d_1)};
        auto all = last[c]
                       .plus(copies_in_previous(row - 1), earlier[c])
                       .plus(copies_in_next(row - 1, p.height), k);
        if (!kBoth) all.d_0 = -Real{0};
        const auto gradient = measure.gradient(all, above.s[c], above.d[c], cotangent_above);
        d_x.at[c] = above.counts ? gradient.x : 0, d_y.at[c] = above.counts ? gradient.y : 0;
        earlier[c] = last[c], last[c] = k;
      }
      store(p.d_x, row - 1, d_x);
      if (kBoth) store(p.d_y, row - 1, d_y);
      above = middle, middle = below, cotangent_above = cotangent;
    }
  }
}

}  // namespace

void photometric_loss_backward(const Device& device, const PhotometricParams& p) {
  dispatch_group(p, [&](auto element, auto group, auto is_masked) {
    using T = decltype(element);
    constexpr int kGroup = decltype(group)::value;
    constexpr bool kMasked = decltype(is_masked)::value;
    launch_strips(device,
                  p.d_y ? photometric_backward_kernel<T, kGroup, true, kMasked>
                        : photometric_backward_kernel<T, kGroup, false, kMasked>,
                  p, 2, p.channels / kGroup);
  });
}

}  // namespace jaxops::losses
