// The sizes of NinferKvFormat, and its pattern of signs.
#pragma once

#include "arithmetic.h"

namespace ninfer {

constexpr int kLeastKvExponent = -32, kMostKvExponent = 32;  // of an FP8 scale

NINFER_SHARED constexpr int kv_code_bits(int format) {
  return format == NINFER_KV_BF16 ? 16 : format == NINFER_KV_NVFP4 ? 4 : 8;
}

NINFER_SHARED constexpr int kv_scale_bytes(int format) {
  return format == NINFER_KV_BF16 ? 0 : format == NINFER_KV_INT8 ? 2 : 1;
}

NINFER_SHARED constexpr int kv_group(int format, int head_size) {
  return format == NINFER_KV_NVFP4 ? 16 : format == NINFER_KV_INT8 || head_size == 64 ? 64 : 128;
}

// Of one head's keys, or its values, in a page.
NINFER_SHARED constexpr int kv_codes_bytes(int format, int head_size) {
  return NINFER_PAGE_TOKENS * head_size * kv_code_bits(format) / 8;
}

NINFER_SHARED constexpr int kv_bytes(int format, int head_size) {
  return kv_codes_bytes(format, head_size) +
         NINFER_PAGE_TOKENS * (head_size / kv_group(format, head_size)) * kv_scale_bytes(format);
}

NINFER_SHARED bool spreads_keys(const NinferAttention& op) { return op.key_format != NINFER_KV_BF16; }
NINFER_SHARED bool spreads_values(const NinferAttention& op) { return op.value_format == NINFER_KV_NVFP4; }

// The Rudin-Shapiro sequence. Without it, the transform would gather a constant offset into a single element.
NINFER_SHARED constexpr bool negated_before_spreading(int index) {
  int bits = index & index >> 1;
  bits ^= bits >> 4, bits ^= bits >> 2, bits ^= bits >> 1;
  return bits & 1;
}

}  // namespace ninfer
