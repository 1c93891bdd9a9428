// The photometric loss on CUDA, parallel over strips of the image. The halo is one pixel wide.
#include "losses/photometric/strips.cuh"

namespace jaxops::losses {
namespace {

// A warp walks its strip once for each group of channels, and adds that group's part to the loss.
template <typename T, int kGroup, bool kMasked>
__global__ void __launch_bounds__(kWarpSize, 16)
    photometric_kernel(const __grid_constant__ PhotometricParams p, const Strips strips,
                       const Dissimilarity<Accumulator<T>> measure) {
  using Real = Accumulator<T>;
  using StripColumn = Column<T, kGroup, 1, kMasked>;
  if (grid_item() >= p.items) return;
  const StripColumn own(p, strips, grid_item(), blockIdx.x);
  const int channels = kGroup == 3 ? 3 : p.channels;
  JAXOPS_NO_UNROLL
  for (int channel = 0; channel < channels; channel += kGroup) {
    // The prologue: fill the pipeline with the strip's first row and the one above it.
    const typename StripColumn::Pixels first[] = {own.load(own.top - 1, channel),
                                                  own.load(own.top, channel)};
    auto next = own.load(own.top + 1, channel);
    for (int row = 2; row < kPrefetchRows + 1; ++row) own.prefetch_row(own.top + row, channel);
    auto above = StripColumn::sum_across(first[0]), middle = StripColumn::sum_across(first[1]);
    Real* out = p.loss.contiguous_item<Real>(grid_item()) + int64_t{own.top} * p.width + own.column;

    // The main loop: each row's loads are issued an iteration before they are used.
    JAXOPS_NO_UNROLL
    for (int row = own.top; row < own.bottom;) {
#pragma unroll
      for (int unrolled = 0; unrolled < kUnrolled; ++unrolled, ++row, out += p.width) {
        const auto below = StripColumn::sum_across(next);
        next = own.load(min(row + 2, own.bottom), channel);
        own.prefetch_row(row + kPrefetchRows + 1, channel);
        const bool stores = own.is_inner() && row < own.bottom;
        Real loss = channel > 0 && stores ? *out : -Real{0};
        const typename StripColumn::Windows windows{above, middle, below};
#pragma unroll
        for (int c = 0; c < kGroup; ++c)
          loss += measure.loss(windows.s(c), windows.d(c), middle.d[c]);
        if (stores) *out = middle.counts ? loss : 0;
        above = middle, middle = below;
      }
    }
  }
}

}  // namespace

void photometric_loss(const Device& device, const PhotometricParams& p) {
  dispatch_group(p, [&](auto element, auto group, auto is_masked) {
    launch_strips(
        device,
        photometric_kernel<decltype(element), decltype(group)::value, decltype(is_masked)::value>,
        p, 1, 1);
  });
}

}  // namespace jaxops::losses
