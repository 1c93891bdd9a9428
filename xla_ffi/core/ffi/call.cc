#include "core/ffi/call.h"

#include <algorithm>
#include <bitset>
#include <string>

#include "probes/isolation.h"

namespace jaxops {
namespace {

constexpr int64_t kScratchAlignment = 256;

std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "(" + text + ")";
}

size_t count_present(uint32_t mask) { return std::bitset<32>(mask).count(); }

// `mask` has a bit for each of `names`, and `buffers` holds those whose bit is set.
Buffer find_buffer(std::string_view name, const Call::Names& names, uint32_t mask,
                   const std::vector<RawBuffer>& buffers, const Shape& batch, Buffer::Role role) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::logic_error(std::string(name) + " was not declared");
  const uint32_t bit = 1u << (found - names.begin());
  return {*found, mask & bit ? &buffers[count_present(mask & (bit - 1))] : nullptr, batch, role};
}

std::string to_json(const Call::Names& names) {
  std::string text;
  for (std::string_view name : names)
    text += (text.empty() ? "\"" : ", \"") + std::string(name) + '"';
  return "[" + text + "]";
}

// Fills in how `view` maps the items of `batch` to a buffer of this shape.
void map_items(const Shape& batch, const Shape& shape, int64_t item_bytes, Batched& view) {
  if (std::equal(batch.begin(), batch.end(), shape.begin())) {
    view.bytes_per_item = item_bytes;
    return;
  }
  if (product(batch) == 0) return;
  int64_t inner_items = 1, bytes = item_bytes;
  bool in_run = false;
  for (size_t axis = batch.size(); axis-- > 0;) {
    if (batch[axis] == 1) continue;
    const bool whole = shape[axis] != 1;
    if (whole && !in_run) {
      require(view.runs < Batched::kMaxRuns, "mapped and shared axes alternate more than ",
              Batched::kMaxRuns, " times in ", to_string(shape), "; merge some levels of vmap");
      view.run[view.runs++] = {inner_items, 1, bytes};
    }
    if (whole) view.run[view.runs - 1].extent *= batch[axis];
    in_run = whole;
    inner_items *= batch[axis];
    bytes *= shape[axis];
  }
}

}  // namespace

int64_t product(const Shape& shape) {
  if (std::count(shape.begin(), shape.end(), 0)) return 0;
  int64_t total = 1;
  for (int64_t size : shape) {
    require(!__builtin_mul_overflow(total, size, &total), "a shape has over 2^63 elements");
  }
  return total;
}

const RawBuffer& Buffer::present() const {
  require(raw_ != nullptr, name_, " is missing");
  return *raw_;
}

DType Buffer::float_dtype() const {
  require(is_float(dtype()), name_, " must be floating, got ", dtype());
  return dtype();
}

int64_t Buffer::bytes() const { return raw_ ? product(raw_->shape) * byte_width(raw_->dtype) : 0; }

Shape Buffer::item_shape(size_t rank) const {
  const Shape& shape = present().shape;
  require(shape.size() == batch_.size() + rank, name_, " must have ", batch_.size(),
          " batch axes and ", rank, " more, got ", shape.size(), " axes");
  return Shape(shape.end() - rank, shape.end());
}

Shape Buffer::item_shape() const {
  return item_shape(std::max<size_t>(present().shape.size() - batch_.size(), 1));
}

Batched Buffer::checked_view(DType dtype, const Shape& item, size_t whole_axes) const {
  const RawBuffer& raw = present();
  require(raw.dtype == dtype, name_, " must be ", dtype, ", got ", raw.dtype);
  if (item_shape(item.size()) != item) {
    require(false, name_, " must end in ", to_string(item), ", got ", to_string(raw.shape));
  }
  if (!std::equal(batch_.begin(), batch_.begin() + whole_axes, raw.shape.begin())) {
    require(false, name_, " must start with ", to_string(batch_), ", got ", to_string(raw.shape));
  }
  Batched view;
  if (bytes() == 0) return view;
  view.data = static_cast<char*>(raw.data);
  view.dtype = dtype;
  map_items(batch_, raw.shape, product(item) * byte_width(dtype), view);
  return view;
}

Batched Buffer::view(DType dtype, const Shape& item) const {
  return checked_view(dtype, item, is_result_ ? batch_.size() : 0);
}

Batched Buffer::optional_view(DType dtype, const Shape& item) const {
  return raw_ ? view(dtype, item) : Batched{};
}

Batched Buffer::optional_floats(const Shape& item) const {
  return raw_ ? view(float_dtype(), item) : Batched{};
}

Batched Buffer::optional_sum(DType dtype, const Shape& item) const {
  return raw_ ? checked_view(dtype, item, is_result_ ? batch_.size() - 1 : 0) : Batched{};
}

Call::Call(std::vector<RawBuffer> operands, std::vector<RawBuffer> results, Attributes attributes)
    : operands_(std::move(operands)),
      results_(std::move(results)),
      attributes_(std::move(attributes)),
      operand_mask_(attribute("operands", 1, INT32_MAX)),
      result_mask_(attribute("results", 1, INT32_MAX)),
      batch_(attribute("batch_rank", 1, 64), 1) {
  if (results_.size() == count_present(result_mask_) + 1) {
    const RawBuffer& scratch = results_.back();
    require(scratch.dtype == DType::kUInt8, "scratch must be uint8, got ", scratch.dtype);
    scratch_ = static_cast<char*>(scratch.data);
    scratch_bytes_ = product(scratch.shape);
    results_.pop_back();
  }
  require(operands_.size() == count_present(operand_mask_), "expected ",
          count_present(operand_mask_), " operands, got ", operands_.size());
  require(results_.size() == count_present(result_mask_), "expected ", count_present(result_mask_),
          " results, got ", results_.size());

  for (const auto* buffers : {&operands_, &results_}) {
    for (const RawBuffer& buffer : *buffers) {
      require(buffer.shape.size() >= batch_.size(), "a buffer has ", buffer.shape.size(),
              " axes, fewer than the ", batch_.size(), " of the batch");
      for (size_t axis = 0; axis < batch_.size(); ++axis) {
        const int64_t size = buffer.shape[axis];
        if (batch_[axis] == 1) batch_[axis] = size;
        require(size == 1 || size == batch_[axis], "batch axis ", axis, " has both size ",
                batch_[axis], " and size ", size);
      }
    }
  }
  items_ = product(batch_);
}

bool Call::shares_in_part() const {
  for (const RawBuffer& buffer : operands_) {
    bool shares = false, owns = false;
    for (size_t axis = 0; axis < batch_.size(); ++axis)
      shares |= buffer.shape[axis] != batch_[axis], owns |= buffer.shape[axis] != 1;
    if (shares && owns) return true;
  }
  return false;
}

void Call::declare(Names operands, Names results) {
  require(operand_mask_ >> operands.size() == 0, "expected at most ", operands.size(), " operands");
  require(result_mask_ >> results.size() == 0, "expected at most ", results.size(), " results");
  operand_names_ = std::move(operands);
  result_names_ = std::move(results);
}

Buffer Call::operand(std::string_view name) const {
  return find_buffer(name, operand_names_, operand_mask_, operands_, batch_, Buffer::kOperand);
}

Buffer Call::result(std::string_view name) const {
  return find_buffer(name, result_names_, result_mask_, results_, batch_, Buffer::kResult);
}

std::string Call::describe() const {
  std::string parts;
  for (const auto& [name, bytes] : scratch_parts_) {
    parts += (parts.empty() ? "[\"" : ", [\"") + std::string(name) + "\", " +
             std::to_string(bytes) + "]";
  }
  return "{\"operands\": " + to_json(operand_names_) + ", \"results\": " + to_json(result_names_) +
         ", \"scratch\": [" + parts + "]}";
}

int64_t Call::attribute(const char* name, int64_t least, int64_t most) const {
  return bounded(name, attributes_(name), least, most);
}

void* Call::take_scratch(std::string_view name, int64_t count, int64_t width) {
  const int64_t start = ceil_div(scratch_used_, kScratchAlignment) * kScratchAlignment;
  require(count <= (scratch_bytes_ - start) / width, "scratch has ", scratch_bytes_,
          " bytes, too few for ", name, ": ", count, " elements of ", width, " bytes at offset ",
          start);
  scratch_parts_.push_back({name, count * width});
  scratch_used_ = start + count * width;
#ifdef JAXOPS_PROBES
  return probes::Isolation::scratch(count * width);
#else
  return scratch_ + start;
#endif
}

}  // namespace jaxops
