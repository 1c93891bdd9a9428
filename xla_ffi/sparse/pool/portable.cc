// The segmented reduction, on either back end. A task reduces a few channels of one output, in the
// order of its entries, so the result is deterministic.
//
// A segment may be very long, as in global pooling. So a first pass reduces each *chunk* of entries
// that lies within one segment, and the output's task then merges those partial results.
#include "core/parallel/for_each.h"
#include "sparse/pool/params.h"

namespace jaxops::sparse {

#ifdef __CUDACC__
constexpr int kTaskChannels = 4;  // one 16-byte load of float32
#else
constexpr int kTaskChannels = 16;  // one cache line of float32
#endif
constexpr int kChunk = 128;  // entries

// With `picks`, the result is one of the rows' elements. Otherwise it is a sum.
template <typename T, bool picks>
struct SegmentedReduction {
  using Real = Accumulator<T>;

  // A partial result. Its tag is the number of terms, or for a maximum or a first, one more than
  // the row that was picked. So a zeroed one is empty.
  struct Partial {
    Real value;
    int tag;
  };

  ReduceParams p;
  int tasks_per_row, chunks;
  int* starts;  // of each segment, and the end of the last
  Partial* chunk_parts;

  // A maximum prefers NaN, and of equal values the lowest row.
  JAXOPS_HD void merge(Partial& part, const Partial& other) const {
    if constexpr (picks) {
      const bool is_nan = part.value != part.value, other_is_nan = other.value != other.value;
      const bool ties =
          p.reducer == Reducer::kFirst || part.value == other.value || (is_nan && other_is_nan);
      const bool wins = ties ? other.tag < part.tag : other_is_nan || other.value > part.value;
      if (other.tag > 0 && (part.tag == 0 || wins)) part = other;
    } else {
      part.value += other.value, part.tag += other.tag;
    }
  }

  JAXOPS_HD void add_entries(Partial (&parts)[kTaskChannels], int64_t item, int output, int channel,
                             int begin, int end) const {
    const T* const x = p.x.item<const T>(item);
    const int* const rows = p.rows.item<const int>(item);
    const int* const chosen = p.chosen.item<const int>(item);
    const Real* const weights = p.weights.item<const Real>(item);
    for (int entry = begin; entry < end; ++entry) {
      const int row = read_only(rows + entry);
      if (!in_range(row, p.sources)) continue;
      const int64_t first = int64_t{row} * p.channels + channel;
      const Real weight = weights ? weights[entry] : 1;
      JAXOPS_UNROLL_ON_GPU
      for (int c = 0; c < kTaskChannels; ++c) {
        if (c >= p.channels - channel || (chosen && chosen[first + c] != output)) continue;
        const Real value = widen(x[first + c]);
        merge(parts[c], picks ? Partial{value, row + 1} : Partial{weight * value, 1});
      }
    }
  }

  // The output that has all of a chunk, or -1.
  JAXOPS_HD int owner(int64_t item, int chunk) const {
    const int* const segments = p.segments.item<const int>(item) + chunk * kChunk;
    return segments[0] == segments[kChunk - 1] && in_range(segments[0], p.outputs) ? segments[0]
                                                                                   : -1;
  }

  JAXOPS_HD Partial* parts_of(int64_t item, int chunk) const {
    return chunk_parts + (item * chunks + chunk) * p.channels;
  }

  JAXOPS_HD void reduce_chunk(int64_t item, int chunk, int channel) const {
    const int output = owner(item, chunk);
    if (output < 0) return;
    Partial parts[kTaskChannels] = {};
    add_entries(parts, item, output, channel, chunk * kChunk, (chunk + 1) * kChunk);
    JAXOPS_UNROLL_ON_GPU
    for (int c = 0; c < kTaskChannels; ++c) {
      if (c < p.channels - channel) parts_of(item, chunk)[channel + c] = parts[c];
    }
  }

  JAXOPS_HD void reduce_output(int64_t item, int output, int channel) const {
    const int* const bounds = starts ? starts + item * (p.outputs + int64_t{1}) + output : nullptr;
    int begin = bounds ? bounds[0] : output * p.width;
    const int end = bounds ? bounds[1] : begin + p.width;
    Partial parts[kTaskChannels] = {};
    double of_chunks[kTaskChannels] = {};  // a segment may have so many that float32 would drift
    while (begin < end) {
      const int chunk = begin / kChunk;
      const int length = bounds ? std::min(kChunk - begin % kChunk, end - begin) : p.width;
      if (bounds && length == kChunk && owner(item, chunk) >= 0) {
        JAXOPS_UNROLL_ON_GPU
        for (int c = 0; c < kTaskChannels; ++c) {
          if (c >= p.channels - channel) continue;
          Partial part = parts_of(item, chunk)[channel + c];
          if (!picks) of_chunks[c] += part.value, part.value = 0;
          merge(parts[c], part);
        }
      } else {
        add_entries(parts, item, output, channel, begin, begin + length);
      }
      begin += length;
    }
    const int64_t first = int64_t{output} * p.channels + channel;
    const bool is_mean = p.reducer == Reducer::kMean;
    JAXOPS_UNROLL_ON_GPU
    for (int c = 0; c < kTaskChannels; ++c) {
      if (c >= p.channels - channel) continue;
      Partial& part = parts[c];
      if (!picks && bounds) part.value += of_chunks[c];
      p.y.contiguous_item<T>(item)[first + c] =
          narrow<T>(is_mean ? part.value / std::max(part.tag, 1) : part.value);
      if (picks) p.residuals.contiguous_item<int>(item)[first + c] = part.tag - 1;
    }
    if (is_mean && channel == 0) p.residuals.contiguous_item<int>(item)[output] = parts[0].tag;
  }
};

template <typename T, bool picks>
void reduce_as(const Device& device, Call& call, const ReduceParams& p) {
  SegmentedReduction<T, picks> r{p, int(std::max<int64_t>(ceil_div(p.channels, kTaskChannels), 1)),
                                 p.entries / kChunk, nullptr, nullptr};
  const int64_t items = call.items(), bounds = p.outputs + int64_t{1};
  if (p.segments) {
    r.starts = call.scratch<int>("segment_starts", product({items, bounds}));
    r.chunk_parts = call.scratch<typename SegmentedReduction<T, picks>::Partial>(
        "chunk_partials", product({items, r.chunks, p.channels}));
    // Find where each segment starts, by bisection. Even if the segments are not sorted, its
    // results ascend with the output, so the ranges stay valid.
    for_each(device, items, bounds, [=] JAXOPS_LAMBDA(int64_t item, int64_t output) {
      const int* const segments = r.p.segments.template item<const int>(item);
      int low = 0;
      for (int high = r.p.entries; low < high;) {
        const int middle = low + (high - low) / 2;
        segments[middle] < output ? low = middle + 1 : high = middle;
      }
      r.starts[item * bounds + output] = low;
    });
    for_each(device, items, int64_t{r.chunks} * r.tasks_per_row,
             [=] JAXOPS_LAMBDA(int64_t item, int64_t task) {
               r.reduce_chunk(item, task / r.tasks_per_row, task % r.tasks_per_row * kTaskChannels);
             });
  }
  for_each(device, items, int64_t{p.outputs} * r.tasks_per_row,
           [=] JAXOPS_LAMBDA(int64_t item, int64_t task) {
             r.reduce_output(item, task / r.tasks_per_row, task % r.tasks_per_row * kTaskChannels);
           });
}

void reduce_rows(const Device& device, Call& call, const ReduceParams& p) {
  dispatch_float(call.operand("x").dtype(), [&](auto element) {
    using T = decltype(element);
    p.picks() ? reduce_as<T, true>(device, call, p) : reduce_as<T, false>(device, call, p);
  });
}

}  // namespace jaxops::sparse
