// Reads integer codes in the layouts of NinferPacking.
#pragma once

#include "arithmetic.h"

namespace ninfer {

NINFER_SHARED constexpr bool is_integer(int format) { return format >= NINFER_INT4; }

NINFER_SHARED constexpr int integer_bits(int format) { return format == NINFER_INT8 ? 8 : 4 + format - NINFER_INT4; }

NINFER_SHARED int groups_per_row(const NinferSlab& slab) { return ceil_div(slab.inputs, slab.group); }

// Field `index` of an array of fields of 1, 2, 4 or 8 bits.
NINFER_SHARED uint32_t bit_field(const void* fields, int64_t index, int bits) {
  return static_cast<const uint8_t*>(fields)[index * bits >> 3] >> (index * bits & 7) & ((1u << bits) - 1);
}

template <int kBits>
NINFER_SHARED uint32_t integer_code(const NinferSlab& slab, int64_t row, int64_t column) {
  constexpr int kLowBits = kBits == 8 ? 8 : 4, kInWord = 32 / kLowBits;
  int64_t index = row * slab.inputs + column;
  if (slab.packing == NINFER_GPTQ) index = (column / kInWord * slab.rows + row) * kInWord + column % kInWord;
  if (slab.packing == NINFER_AWQ) index = column * slab.rows + row / 8 * 8 + row % 8 / 2 + row % 2 * 4;
  uint32_t code = bit_field(slab.codes, index, kLowBits);
  if (kBits > kLowBits) code |= bit_field(slab.high_bits, index, kBits - kLowBits) << kLowBits;
  return slab.packing == NINFER_BY_ROWS_SIGNED ? code ^ 1u << (kBits - 1) : code;
}

}  // namespace ninfer
