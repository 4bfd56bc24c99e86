// Arithmetic modulo the prime 2^32 - 5. See ring/field.py.
#pragma once

#include "kernels.hpp"

namespace hush {
namespace {

using signed_word = std::int64_t;
constexpr signed_word kModulus = 4294967291, kHalfModulus = kModulus / 2;

// As 2^32 is 5 in the field, this keeps the residue and drops 29 bits.
inline signed_word fold(signed_word value) {
  return (value & 0xFFFFFFFF) + 5 * (value >> 32);
}

// For a value within one modulus of the centred range.
inline residue centre(signed_word value) {
  value -= value > kHalfModulus ? kModulus : 0;
  return static_cast<residue>(value + (value < -kHalfModulus ? kModulus : 0));
}

inline residue reduced(signed_word value) { return centre(fold(fold(value))); }

void reduce(const word* values, residue* out, size_t count) {
  for (size_t i = 0; i < count; ++i) out[i] = reduced(static_cast<signed_word>(values[i]));
}

void reduce_with_signs(const word* values, residue* out, residue* signs, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    out[i] = reduced(static_cast<signed_word>(values[i]));
    signs[i] = static_cast<residue>(values[i] >> 63);
  }
}

bool is_centred(const residue* values, size_t count) {
  half largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const half raised = static_cast<half>(values[i]) + half{kHalfModulus};
    largest = raised > largest ? raised : largest;
  }
  return largest < kModulus;
}

void add_residues(residue* total, const residue* term, bool subtracts, size_t count) {
  // This stays in 32 bits, where a vector has twice the lanes. Taking off the modulus adds 5.
  constexpr residue kHalf = kHalfModulus;
  for (size_t i = 0; i < count; ++i) {
    const half added = subtracts ? -static_cast<half>(term[i]) : static_cast<half>(term[i]);
    const residue a = total[i], b = static_cast<residue>(added);
    const bool is_above = a > kHalf - (b > 0 ? b : 0), is_below = a < -kHalf - (b < 0 ? b : 0);
    total[i] = static_cast<residue>(static_cast<half>(a) + added + 5 * is_above - 5 * is_below);
  }
}

void lift(const word* opened, residue* tops, bool is_first, size_t count) {
  constexpr signed_word kOffset = signed_word{1} << 62;
  for (size_t i = 0; i < count; ++i) {
    const auto value = static_cast<signed_word>(opened[i]);
    const signed_word is_high = static_cast<signed_word>(opened[i] + kOffset) >> 63;
    const signed_word own = is_first ? fold(value) + (value < -kOffset ? 25 : 0) : 0;
    tops[i] = centre(fold(own - 25 * (tops[i] & is_high)));
  }
}

// Each product is summed mod 2^64, and its high half apart, from which the low halves' sum follows.
inline residue from_sums(word total, signed_word high) {
  const word low = total - (static_cast<word>(high) << 32);
  return reduced(static_cast<signed_word>((low & 0xFFFFFFFF) + 5 * (low >> 32)) + 5 * fold(high));
}

void weigh(const residue* values, const residue* weights, residue* out, size_t outer, size_t length,
           size_t inner) {
  constexpr size_t kColumns = 1024;
  for (size_t i = 0; i < outer; ++i, values += length * inner, out += inner) {
    if (inner == 1) {
      word total = 0;
      signed_word high = 0;
      for (size_t j = 0; j < length; ++j) {
        const signed_word product = signed_word{values[j]} * weights[j];
        total += static_cast<word>(product), high += product >> 32;
      }
      *out = from_sums(total, high);
      continue;
    }
    for (size_t start = 0; start < inner; start += kColumns) {
      const size_t width = inner - start < kColumns ? inner - start : kColumns;
      word totals[kColumns];
      signed_word highs[kColumns];
      for (size_t k = 0; k < width; ++k) totals[k] = 0, highs[k] = 0;
      for (size_t j = 0; j < length; ++j)
        for (size_t k = 0; k < width; ++k) {
          const signed_word product = signed_word{values[j * inner + start + k]} * weights[j];
          totals[k] += static_cast<word>(product), highs[k] += product >> 32;
        }
      for (size_t k = 0; k < width; ++k) out[start + k] = from_sums(totals[k], highs[k]);
    }
  }
}

}  // namespace
}  // namespace hush
