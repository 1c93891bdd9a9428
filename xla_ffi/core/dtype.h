// Element types, their conversions, and dispatch on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/ffi/error.h"
#include "core/math/fast_divmod.h"
#include "core/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace jaxops {

enum class DType {
  kOther,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kBool
};

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr const char* kNames[] = {"an unsupported dtype",
                                    "float16",
                                    "bfloat16",
                                    "float32",
                                    "float64",
                                    "int8",
                                    "int16",
                                    "int32",
                                    "int64",
                                    "uint8",
                                    "uint16",
                                    "uint32",
                                    "uint64",
                                    "bool"};
  return out << kNames[static_cast<int>(dtype)];
}

constexpr bool is_float(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kFloat64;
}
constexpr bool is_integer(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUInt64; }

JAXOPS_HD constexpr int byte_width(DType dtype) {
  using D = DType;
  if (dtype == D::kFloat32 || dtype == D::kInt32 || dtype == D::kUInt32) return 4;
  if (dtype == D::kFloat64 || dtype == D::kInt64 || dtype == D::kUInt64) return 8;
  const bool half = dtype == D::kFloat16 || dtype == D::kBFloat16;
  return half || dtype == D::kInt16 || dtype == D::kUInt16 ? 2 : 1;
}

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// The type in which elements of type T are multiplied and summed.
template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr DType accumulator(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

template <typename To, typename From>
JAXOPS_HD To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// `widen` converts an element to its accumulator type, and `narrow` converts back.
JAXOPS_HD double widen(double value) { return value; }
JAXOPS_HD float widen(float value) { return value; }
JAXOPS_HD float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

// The host conversions of float16 have no branch, so that they vectorise, and never touch a
// subnormal float32, which XLA's threads flush to zero.
JAXOPS_HD float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const int32_t magnitude = value.bits & 0x7fff;
  const uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16;
  return bit_cast<float>((magnitude < 0x400 ? subnormal : rebiased) | sign);
#endif
}

// Rounds to the nearest T, ties to even.
template <typename T>
JAXOPS_HD T narrow(Accumulator<T> value) {
  return value;
}

template <>
JAXOPS_HD BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return {static_cast<uint16_t>(value != value ? 0x7fc0 : rounded)};
#endif
}

template <>
JAXOPS_HD Float16 narrow<Float16>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5 a float32 has the spacing of float16's subnormals, so the sum does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  const uint32_t finite = magnitude < 113u << 23 ? subnormal : normal;
  const uint32_t special = value != value ? 0x7e00 : 0x7c00;
  return {
      static_cast<uint16_t>((magnitude < 143u << 23 ? finite : special) | (bits >> 16 & 0x8000))};
#endif
}

// An array of floats whose dtype is known only at run time. It serves secondary inputs, such as
// coordinates, which are read too seldom to be worth a kernel instantiation for each dtype.
struct AnyFloats {
  const void* data;
  DType dtype;

  // A caller that knows the elements' type may name it.
  template <typename Real, typename Known = AnyFloats>
  JAXOPS_HD Real load(int64_t index) const {
    if constexpr (!std::is_same_v<Known, AnyFloats>) {
      return widen(static_cast<const Known*>(data)[index]);
    } else {
      if (dtype == DType::kFloat32) return load<Real, float>(index);
      if (dtype == DType::kFloat64) return load<Real, double>(index);
      return dtype == DType::kFloat16 ? load<Real, Float16>(index) : load<Real, BFloat16>(index);
    }
  }
};

// The same for a result. Only float64 results are computed in double.
struct AnyFloatsOut {
  void* data;
  DType dtype;

  JAXOPS_HD void store(int64_t index, double value) const {
    static_cast<double*>(data)[index] = value;
  }
  JAXOPS_HD void store(int64_t index, float value) const {
    if (dtype == DType::kFloat32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<uint16_t*>(data)[index] =
          dtype == DType::kFloat16 ? narrow<Float16>(value).bits : narrow<BFloat16>(value).bits;
    }
  }
};

// An array of integers whose type is known only at run time. A uint64 of 2^63 or more loads as the
// negative number with its bits.
struct AnyInts {
  const void* data;
  DType dtype;

  JAXOPS_HD int64_t load(int64_t index) const {
    if (dtype == DType::kUInt8) return static_cast<const uint8_t*>(data)[index];
    if (dtype == DType::kInt32) return static_cast<const int32_t*>(data)[index];
    if (dtype == DType::kInt8) return static_cast<const int8_t*>(data)[index];
    if (dtype == DType::kInt16) return static_cast<const int16_t*>(data)[index];
    if (dtype == DType::kUInt16) return static_cast<const uint16_t*>(data)[index];
    if (dtype == DType::kUInt32) return static_cast<const uint32_t*>(data)[index];
    return static_cast<const int64_t*>(data)[index];
  }
};

template <typename Real>
constexpr Real kNaN = std::numeric_limits<Real>::quiet_NaN();

template <typename Real>
JAXOPS_HD bool is_finite(Real value) {
  return std::abs(value) <= std::numeric_limits<Real>::max();
}

// Calls `body` with a value of the C++ type that stores `dtype`.
template <typename Body>
void dispatch_float(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Float16{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    default:
      require(false, "expected a floating dtype, got ", dtype);
  }
}

}  // namespace jaxops
