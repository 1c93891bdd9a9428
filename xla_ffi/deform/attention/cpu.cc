// Deformable attention on the CPU. The result and the points' gradients are parallel over rows.
// d_value is parallel over heads, which share no pixel, so that its sums have a fixed order.
#include "core/cpu/bilinear_rows.h"
#include "core/parallel/for_each.h"
#include "deform/attention/math.h"

namespace jaxops::deform {
namespace {

// Calls body(points, the row's head of `value`, row, item) for every row.
template <typename T, typename Body>
void for_each_row(const Device& device, const AttentionParams& p, const Body& body) {
  constexpr int kRowsPerTask = 256;
  for_each_range(device, p.items, p.rows(), kRowsPerTask,
                 [&](int64_t item, int64_t begin, int64_t end) {
                   const AttentionPoints<Accumulator<T>> points(p, item);
                   for (int64_t row = begin; row < end; ++row) {
                     const T* const head = p.value.item<const T>(item) + row % p.heads * p.channels;
                     body(points, ChannelSlice<const T>{head, p.stride(), p.channels}, row, item);
                   }
                 });
}

}  // namespace

void attend(const Device& device, const AttentionParams& p) {
  dispatch_float(p.value.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Accumulator<T>;
    for_each_row<T>(device, p,
                    [&](const auto& points, const auto& head, int64_t row, int64_t item) {
                      T* const y = p.y.contiguous_item<T>(item) + row * p.channels;
                      write_sum_of_samples(head, y, [&](const auto& slice, Real* sum) {
                        for (int index = 0; index < p.points; ++index) {
                          const auto point = points.locate(row, index);
                          if (point.place == point.kInvalid)
                            std::fill_n(sum, slice.channels, kNaN<Real>);
                          slice.gather(point.terms(), sum);
                        }
                      });
                    });
  });
}

void point_gradients(const Device& device, const AttentionParams& p) {
  dispatch_float(p.value.dtype, [&](auto element) {
    using T = decltype(element);
    for_each_row<T>(device, p,
                    [&](const auto& points, const auto& head, int64_t row, int64_t item) {
                      const T* const dy = p.y.item<const T>(item) + row * p.channels;
                      for (int index = 0; index < p.points; ++index) {
                        const auto point = points.locate(row, index);
                        points.store_gradients(row, index, point, head.dots(point.cell, dy));
                      }
                    });
  });
}

void scatter_value_gradient(const Device& device, const AttentionParams& p) {
  dispatch_float(p.value.dtype, [&](auto element) {
    using T = decltype(element);
    using Real = Accumulator<T>;
    for_each_range(device, p.items, p.heads, 1, [&](int64_t item, int64_t head, int64_t) {
      const AttentionPoints<Real> points(p, item);
      const ChannelSlice<Real> d_head{p.d_value.contiguous_item<Real>(item) + head * p.channels,
                                      p.stride(), p.channels};
      for (int64_t row = head; row < p.rows(); row += p.heads) {
        const T* const dy = p.y.item<const T>(item) + row * p.channels;
        for (int index = 0; index < p.points; ++index)
          d_head.scatter(points.locate(row, index).terms(), dy);
      }
    });
  });
}

int merged_terms(const AttentionParams&) { return 1; }

}  // namespace jaxops::deform
