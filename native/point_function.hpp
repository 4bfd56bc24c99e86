// One level of many point functions' trees. A node is two words, and its lowest bit is its control
// bit. The caller has put the nodes through AES. ring/point_function.py has their twins.
#pragma once

#include "kernels.hpp"

namespace hush {
namespace {

struct Block {
  word low, high;
};

inline Block hashed(const word* node, const word* permuted) {
  const word low = node[0] ^ permuted[0], high = node[1] ^ permuted[1];
  return {high, low ^ high};
}

void correct_level(const word* __restrict nodes, const word* __restrict permuted,
                   const word* __restrict points, size_t bit, word* __restrict corrections,
                   size_t count) {
  const word *others = nodes + 2 * count, *others_permuted = permuted + 2 * count;
  for (size_t i = 0; i < count; ++i) {
    const Block first = hashed(nodes + 2 * i, permuted + 2 * i);
    const Block second = hashed(others + 2 * i, others_permuted + 2 * i);
    const word goes_left = (points[i] >> bit & 1) - 1;
    corrections[2 * i] = first.low ^ second.low ^ (goes_left & (nodes[2 * i] ^ others[2 * i]));
    corrections[2 * i + 1] =
        first.high ^ second.high ^ (goes_left & (nodes[2 * i + 1] ^ others[2 * i + 1]));
  }
}

void descend_level(word* __restrict nodes, const word* __restrict permuted,
                   const word* __restrict points, size_t bit, const word* __restrict corrections,
                   word* __restrict left_exits, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const Block node = {nodes[2 * i], nodes[2 * i + 1]};
    const Block hash = hashed(nodes + 2 * i, permuted + 2 * i);
    const word goes_right = -(points[i] >> bit & 1), corrects = -(node.low & 1);
    const word low = hash.low ^ (goes_right & node.low) ^ (corrects & corrections[2 * i]);
    nodes[2 * i] = low;
    nodes[2 * i + 1] = hash.high ^ (goes_right & node.high) ^ (corrects & corrections[2 * i + 1]);
    left_exits[i] ^= ~goes_right & (node.low ^ low) & 1;
  }
}

}  // namespace
}  // namespace hush
