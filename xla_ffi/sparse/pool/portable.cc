// A task reduces some channels of one output, in the order of its entries. Chunks of entries that
// lie inside one segment are reduced beforehand, so that a long segment is shared among tasks.
#include "core/parallel/for_each.h"
#include "sparse/pool/params.h"

namespace jaxops::sparse {

#ifdef __CUDACC__
constexpr int kTaskChannels = 4;
#else
constexpr int kTaskChannels = 16;
#endif
constexpr int kChunk = 128;

template <typename T, bool picks>
struct Reducing {
  using Real = Accumulator<T>;

  // The note is a number of terms, or one more than the row that was picked.
  struct Part {
    Real value;
    int note;
  };

  Reduction p;
  int tasks_per_row, chunks;
  int* starts;  // of each segment, and the end of the last
  Part* chunk_parts;

  JAXOPS_HD void join(Part& part, const Part& other) const {
    if constexpr (picks) {
      const bool is_nan = part.value != part.value, other_is_nan = other.value != other.value;
      const bool ties =
          p.reducer == Reducer::kFirst || part.value == other.value || (is_nan && other_is_nan);
      const bool wins = ties ? other.note < part.note : other_is_nan || other.value > part.value;
      if (other.note > 0 && (part.note == 0 || wins)) part = other;
    } else {
      part.value += other.value, part.note += other.note;
    }
  }

  JAXOPS_HD void add_entries(Part (&parts)[kTaskChannels], int64_t item, int output, int channel,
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
      JAXOPS_UNROLLED_IF_KNOWN
      for (int c = 0; c < kTaskChannels; ++c) {
        if (c >= p.channels - channel || (chosen && chosen[first + c] != output)) continue;
        const Real value = widen(x[first + c]);
        join(parts[c], picks ? Part{value, row + 1} : Part{weight * value, 1});
      }
    }
  }

  // The output that has all of a chunk, or -1.
  JAXOPS_HD int owner(int64_t item, int chunk) const {
    const int* const segments = p.segments.item<const int>(item) + chunk * kChunk;
    return segments[0] == segments[kChunk - 1] && in_range(segments[0], p.outputs) ? segments[0]
                                                                                   : -1;
  }

  JAXOPS_HD Part* parts_of(int64_t item, int chunk) const {
    return chunk_parts + (item * chunks + chunk) * p.channels;
  }

  JAXOPS_HD void reduce_chunk(int64_t item, int chunk, int channel) const {
    const int output = owner(item, chunk);
    if (output < 0) return;
    Part parts[kTaskChannels] = {};
    add_entries(parts, item, output, channel, chunk * kChunk, (chunk + 1) * kChunk);
    JAXOPS_UNROLLED_IF_KNOWN
    for (int c = 0; c < kTaskChannels; ++c) {
      if (c < p.channels - channel) parts_of(item, chunk)[channel + c] = parts[c];
    }
  }

  JAXOPS_HD void reduce_output(int64_t item, int output, int channel) const {
    const int* const bounds = starts ? starts + item * (p.outputs + int64_t{1}) + output : nullptr;
    int begin = bounds ? bounds[0] : output * p.width;
    const int end = bounds ? bounds[1] : begin + p.width;
    Part parts[kTaskChannels] = {};
    double of_chunks[kTaskChannels] = {};  // a segment may have so many that float32 would drift
    while (begin < end) {
      const int chunk = begin / kChunk;
      const int length = bounds ? std::min(kChunk - begin % kChunk, end - begin) : p.width;
      if (bounds && length == kChunk && owner(item, chunk) >= 0) {
        JAXOPS_UNROLLED_IF_KNOWN
        for (int c = 0; c < kTaskChannels; ++c) {
          if (c >= p.channels - channel) continue;
          Part part = parts_of(item, chunk)[channel + c];
          if (!picks) of_chunks[c] += part.value, part.value = 0;
          join(parts[c], part);
        }
      } else {
        add_entries(parts, item, output, channel, begin, begin + length);
      }
      begin += length;
    }
    const int64_t first = int64_t{output} * p.channels + channel;
    const bool is_mean = p.reducer == Reducer::kMean;
    JAXOPS_UNROLLED_IF_KNOWN
    for (int c = 0; c < kTaskChannels; ++c) {
      if (c >= p.channels - channel) continue;
      Part& part = parts[c];
      if (!picks && bounds) part.value += of_chunks[c];
      p.y.own_item<T>(item)[first + c] =
          narrow<T>(is_mean ? part.value / std::max(part.note, 1) : part.value);
      if (picks) p.notes.own_item<int>(item)[first + c] = part.note - 1;
    }
    if (is_mean && channel == 0) p.notes.own_item<int>(item)[output] = parts[0].note;
  }
};

template <typename T, bool picks>
void reduce_as(const Device& device, Call& call, const Reduction& p) {
  Reducing<T, picks> r{p, int(std::max<int64_t>(ceil_div(p.channels, kTaskChannels), 1)),
                       p.entries / kChunk, nullptr, nullptr};
  const int64_t items = call.items(), bounds = p.outputs + int64_t{1};
  if (p.segments) {
    r.starts = call.scratch<int>(product({items, bounds}));
    r.chunk_parts =
        call.scratch<typename Reducing<T, picks>::Part>(product({items, r.chunks, p.channels}));
    // Bisection's answers ascend with its questions even among unsorted segments.
    for_each(device, items, bounds, [=] JAXOPS_TASK(int64_t item, int64_t output) {
      const int* const segments = r.p.segments.template item<const int>(item);
      int low = 0;
      for (int high = r.p.entries; low < high;) {
        const int middle = low + (high - low) / 2;
        segments[middle] < output ? low = middle + 1 : high = middle;
      }
      r.starts[item * bounds + output] = low;
    });
    for_each(device, items, int64_t{r.chunks} * r.tasks_per_row,
             [=] JAXOPS_TASK(int64_t item, int64_t task) {
               r.reduce_chunk(item, task / r.tasks_per_row, task % r.tasks_per_row * kTaskChannels);
             });
  }
  for_each(device, items, int64_t{p.outputs} * r.tasks_per_row,
           [=] JAXOPS_TASK(int64_t item, int64_t task) {
             r.reduce_output(item, task / r.tasks_per_row, task % r.tasks_per_row * kTaskChannels);
           });
}

void reduce_rows(const Device& device, Call& call, const Reduction& p) {
  dispatch_float(call.operand(0, "x").dtype(), [&](auto element) {
    using T = decltype(element);
    p.picks() ? reduce_as<T, true>(device, call, p) : reduce_as<T, false>(device, call, p);
  });
}

}  // namespace jaxops::sparse
