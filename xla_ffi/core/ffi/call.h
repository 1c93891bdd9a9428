// One FFI call, decoded: its buffers, attributes and scratch memory, with the checks on them.
//
// The operands and results of an op have fixed slots, of which some may be absent. The attributes
// `operands` and `results` are bit masks of the slots that are present, `batch_rank` is the number
// of leading axes, and a last result beyond the mask is scratch memory.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "core/ffi/batched.h"

namespace jaxops {

using Shape = std::vector<int64_t>;

int64_t product(const Shape& shape);

struct RawBuffer {
  void* data;
  DType dtype;
  Shape shape;
};

class Buffer {
 public:
  Buffer(const char* name, const RawBuffer* raw, const Shape& batch, bool is_result)
      : name_(name), raw_(raw), batch_(batch), is_result_(is_result) {}

  explicit operator bool() const { return raw_ != nullptr; }
  DType dtype() const { return present().dtype; }
  DType float_dtype() const;  // which refuses any other
  int64_t bytes() const;

  // The shape of one item, which must have this rank.
  Shape item_shape(size_t rank) const;
  // The same for an item of any rank from 1 on.
  Shape item_shape() const;
  // The size of the last batch axis, which is the op's own.
  int64_t own_items() const { return present().shape[batch_.size() - 1]; }

  // Checks the buffer and returns its view. A result must have the whole batch.
  Batched view(DType dtype, const Shape& item) const;
  // The same for a buffer that may be absent.
  Batched optional_view(DType dtype, const Shape& item) const;
  // The same for a buffer that may be absent and may have any floating dtype.
  Batched optional_floats(const Shape& item) const;
  // The same for a buffer that may be absent, and may be summed over the last batch axis.
  Batched optional_sum(DType dtype, const Shape& item) const;

 private:
  const RawBuffer& present() const;
  Batched checked_view(DType dtype, const Shape& item, size_t whole_axes) const;

  const char* name_;
  const RawBuffer* raw_;
  const Shape& batch_;
  bool is_result_;
};

class Call {
 public:
  using Attributes = std::function<int64_t(std::string_view)>;

  Call(std::vector<RawBuffer> operands, std::vector<RawBuffer> results, Attributes attributes);

  int64_t items() const { return items_; }
  int64_t own_items() const { return batch_.back(); }
  // Whether an operand shares some axes of the batch and not others.
  bool shares_in_part() const;
  Buffer operand(int slot, const char* name) const;
  Buffer result(int slot, const char* name) const;

  // Refuses buffers in slots that the op does not have: such a result would stay unwritten.
  void expect_slots(int operands, int results) const;

  // An integer attribute, which must lie in [least, most].
  int64_t attribute(const char* name, int64_t least, int64_t most) const;

  // A number, passed as the bits of a float64.
  double real_attribute(const char* name) const { return bit_cast<double>(attributes_(name)); }
  double real_attribute(const char* name, double least, double most) const {
    return bounded(name, real_attribute(name), least, most);
  }

  // The next `count` elements of the scratch memory, uninitialised and 256 bytes from the last.
  template <typename T>
  T* scratch(int64_t count) {
    return static_cast<T*>(take_scratch(count, sizeof(T)));
  }

 private:
  void* take_scratch(int64_t count, int64_t width);

  std::vector<RawBuffer> operands_, results_;
  Attributes attributes_;
  uint32_t operand_slots_, result_slots_;
  Shape batch_;
  int64_t items_;
  char* scratch_ = nullptr;
  int64_t scratch_bytes_ = 0, scratch_used_ = 0;
};

}  // namespace jaxops
