// The one kernel behind matmul, convolution and its gradients: a blocked matrix product that
// gathers its operands through tables of offsets, so that no im2col matrix is ever built.
#pragma once

#include "vector.hpp"

namespace hush {
namespace {

// A tile of the result is as large as the registers can hold.
constexpr size_t kTileRows = kLanes == 8 ? 8 : 4;
constexpr size_t kTileVectors = 2, kTileColumns = kTileVectors * kLanes;
static_assert(kTileColumns <= kMaxTileColumns && kBlockRows % kTileRows == 0);

template <size_t Width>
bool is_full_run(const size_t* offsets, size_t count) {
  if (count < Width) return false;
  for (size_t i = 1; i < Width; ++i)
    if (offsets[i] != offsets[0] + i) return false;
  return true;
}

// panel[d][i] = data[along[d] + across[i]], with zeros past `count`.
template <size_t Width>
void pack(const word* data, const size_t* across, size_t count, const size_t* along, size_t depth,
          word* __restrict panel) {
  if (is_full_run<Width>(across, count)) {
    for (size_t d = 0; d < depth; ++d)
      __builtin_memcpy(panel + d * Width, data + along[d] + across[0], Width * sizeof(word));
    return;
  }
  for (size_t i = 0; i < Width; ++i)
    for (size_t d = 0; d < depth; ++d)
      panel[d * Width + i] = i < count ? data[along[d] + across[i]] : 0;
}

void multiply_panels(const word* left, const word* right, size_t depth, word* tile) {
  Vector sums[kTileRows][kTileVectors] = {};
  const Vector* columns = reinterpret_cast<const Vector*>(right);
  for (size_t d = 0; d < depth; ++d, left += kTileRows, columns += kTileVectors)
    for (size_t i = 0; i < kTileRows; ++i)
      for (size_t v = 0; v < kTileVectors; ++v) sums[i][v] += columns[v] * left[i];
  for (size_t i = 0; i < kTileRows; ++i)
    for (size_t v = 0; v < kTileVectors; ++v)
      reinterpret_cast<Vector*>(tile)[i * kTileVectors + v] = sums[i][v];
}

void add_row(const word* __restrict row, word* out, const size_t* columns, size_t count, bool run) {
  if (run)
    for (size_t j = 0, first = columns[0]; j < kTileColumns; ++j) out[first + j] += row[j];
  else
    for (size_t j = 0; j < count; ++j) out[columns[j]] += row[j];
}

void contract(const Contraction& job, word* scratch) {
  word* left_block = scratch;
  word* right_panel = scratch + kBlockRows * kBlockDepth;
  alignas(64) word tile[kTileRows * kTileColumns];

  for (size_t k = 0; k < job.k; k += kBlockDepth) {
    const size_t depth = smaller(kBlockDepth, job.k - k);
    for (size_t m = 0; m < job.m; m += kBlockRows) {
      const size_t height = smaller(kBlockRows, job.m - m);
      for (size_t i = 0; i < height; i += kTileRows)
        pack<kTileRows>(job.left.data, job.left.rows + m + i, height - i, job.left.columns + k,
                        depth, left_block + i * depth);

      for (size_t n = 0; n < job.n; n += kTileColumns) {
        const size_t width = smaller(kTileColumns, job.n - n);
        const bool run = is_full_run<kTileColumns>(job.out.columns + n, width);
        pack<kTileColumns>(job.right.data, job.right.columns + n, width, job.right.rows + k, depth,
                           right_panel);
        for (size_t i = 0; i < height; i += kTileRows) {
          multiply_panels(left_block + i * depth, right_panel, depth, tile);
          for (size_t row = 0; row < smaller(kTileRows, height - i); ++row)
            add_row(tile + row * kTileColumns, job.out.data + job.out.rows[m + i + row],
                    job.out.columns + n, width, run);
        }
      }
    }
  }
}

}  // namespace
}  // namespace hush
