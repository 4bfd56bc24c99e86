// Compiled once per instruction set. Everything here has internal linkage and uses no templates
// from the standard library, or the linker could hand AVX code to a processor without it.
#include "compare.hpp"
#include "contract.hpp"
#include "point_function.hpp"

namespace hush {
namespace {

void scale_down(const word* values, word fraction, word* out, size_t count) {
  for (size_t i = 0; i < count; ++i)
    out[i] = static_cast<word>(static_cast<unsigned __int128>(values[i]) * fraction >> 62);
}

}  // namespace

const Kernels HUSH_KERNELS = {contract,     scale_down, digit_tables, look_up,       gate_products,
                              merge_digits, top_bits,   complement,   correct_level, descend_level};

}  // namespace hush
