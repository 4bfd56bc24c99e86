// The widest vector of words that this build's instruction set has.
#pragma once

#include "kernels.hpp"

namespace hush {
namespace {

#if defined(__AVX512DQ__)
constexpr size_t kLanes = 8;
#elif defined(__AVX2__)
constexpr size_t kLanes = 4;
#else
constexpr size_t kLanes = 1;
#endif

typedef word Vector __attribute__((vector_size(kLanes * sizeof(word)), aligned(8), may_alias));

inline Vector load(const word* from) { return *reinterpret_cast<const Vector*>(from); }

inline void store(word* to, Vector values) { *reinterpret_cast<Vector*>(to) = values; }

constexpr size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

}  // namespace
}  // namespace hush
