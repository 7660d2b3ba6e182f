// One head's keys, or its values, in one page: to and from floats, as NinferKvFormat describes.
#pragma once

#include <algorithm>

#include "../common/kv_formats.h"
#include "minifloats.h"

namespace ninfer::cpu::NINFER_ISA {

// Multiplies by Sylvester's matrix / sqrt(size), which is its own inverse.
inline void hadamard(float* vector, int size) {
  const float factor = 1.f / std::sqrt(float(size));
  for (int i = 0; i < size; i += kLanes) {
    Floats own = load(vector + i) * factor;
    for (int distance = 1; distance < kLanes; distance *= 2) {
      own = __builtin_shuffle(own, lane_numbers() ^ distance) + (lane_numbers() & distance ? -own : own);
    }
    store(vector + i, own);
  }
  for (int distance = kLanes; distance < size; distance *= 2) {
    for (int i = 0; i < size; i += kLanes) {
      if (i & distance) continue;
      const Floats low = load(vector + i), high = load(vector + i + distance);
      store(vector + i, low + high);
      store(vector + i + distance, low - high);
    }
  }
}

inline void negate_some(float* vector, int size) {
  for (int i = 0; i < size; i++) vector[i] *= negated_before_spreading(i) ? -1.f : 1.f;
}

inline void spread(float* vector, int size) {
  negate_some(vector, size);
  hadamard(vector, size);
}

inline void unspread(float* vector, int size) {
  hadamard(vector, size);
  negate_some(vector, size);
}

class KvBlock {
 public:
  KvBlock(void* memory, int format, int head_size)
      : memory_(static_cast<uint8_t*>(memory)), format_(format), size_(head_size), group_(kv_group(format, size_)) {}

  void write(int token, const float* vector) const {
    if (format_ == NINFER_KV_BF16) return convert(vector, size_, reinterpret_cast<NinferBf16*>(codes_of(token)));
    for (int first = 0; first < size_; first += group_) {
      float largest = 0;
      for (int i = first; i < first + group_; i++) largest = std::max(largest, std::abs(vector[i]));
      write_scale(token, first / group_, largest);
      const float scale = read_scale(format_, token, first / group_);
      for (int i = first; i < first + group_; i += kLanes) {
        write_codes(codes_of(token), i, scale > 0 ? load(vector + i) / scale : Floats{});
      }
    }
  }

  // Fills `vectors` [count, head_size].
  void read(int first_token, int count, float* vectors) const {
    if (format_ == NINFER_KV_INT8) return read_scaled<NINFER_KV_INT8>(first_token, count, vectors);
    if (format_ == NINFER_KV_FP8) return read_scaled<NINFER_KV_FP8>(first_token, count, vectors);
    if (format_ == NINFER_KV_NVFP4) return read_scaled<NINFER_KV_NVFP4>(first_token, count, vectors);
    convert(reinterpret_cast<const NinferBf16*>(codes_of(first_token)), count * size_, vectors);
  }

  // Takes NINFER_BLOCK_TOKENS tokens from another page, as they are stored.
  void copy_tokens(int first_token, const KvBlock& source, int source_token) const {
    std::memcpy(codes_of(first_token), source.codes_of(source_token), codes_of(NINFER_BLOCK_TOKENS) - memory_);
    if (format_ == NINFER_KV_BF16) return;
    const auto copy_scales = [&]<class Scale>(Scale) {
      for (int group = 0; group * group_ < size_; group++) {
        std::copy_n(&source.scale_of<Scale>(source_token, group), int(NINFER_BLOCK_TOKENS),
                    &scale_of<Scale>(first_token, group));
      }
    };
    format_ == NINFER_KV_INT8 ? copy_scales(uint16_t{}) : copy_scales(uint8_t{});
  }

  // Some of the elements of all tokens. Unless it is inlined, the compiler finds that it has no effect and drops it.
  [[gnu::always_inline]] void prefetch(unsigned first, unsigned count) const {
    const unsigned bits = kv_code_bits(format_);
    for (unsigned i = 0; i < count * bits / 8; i += kLineBytes) __builtin_prefetch(memory_ + first * bits / 8 + i);
  }

 private:
  uint8_t* codes_of(int token) const { return memory_ + token * size_ * kv_code_bits(format_) / 8; }

  template <class Scale>
  Scale& scale_of(int token, int group) const {
    return reinterpret_cast<Scale*>(codes_of(NINFER_PAGE_TOKENS))[group * NINFER_PAGE_TOKENS + token];
  }

  void write_scale(int token, int group, float largest) const {
    if (format_ == NINFER_KV_INT8) {
      scale_of<uint16_t>(token, group) = Fp16::encode(splat(largest / 127))[0];
    } else if (format_ == NINFER_KV_FP8) {
      const int exponent = (std::bit_cast<uint32_t>(largest / E4m3::kLargest) + 0x7FFFFF) >> 23;  // rounded up
      scale_of<uint8_t>(token, group) = std::clamp(exponent, kLeastKvExponent + 127, kMostKvExponent + 127);
    } else {
      scale_of<uint8_t>(token, group) = E4m3::encode(splat(std::max(largest / E2m1::kLargest, 0x1p-9f)))[0];
    }
  }

  float read_scale(int format, int token, int group) const {
    if (format == NINFER_KV_INT8) return decode_fp16(Words{scale_of<uint16_t>(token, group)})[0];
    const uint32_t code = scale_of<uint8_t>(token, group);
    return format == NINFER_KV_FP8 ? std::bit_cast<float>(code << 23) : decode_e4m3(Words{code << 24})[0];
  }

  // Elements `first` to `first` + kLanes of a vector.
  void write_codes(uint8_t* codes, int first, Floats scaled) const {
    if (format_ == NINFER_KV_INT8) {
      const Floats bounded = clamp_magnitude(scaled, 127);
      store_narrowed(codes + first, Words(bounded + 0x1.8p23f));  // the sum has the nearest integer in its low bits
    } else if (format_ == NINFER_KV_FP8) {
      store_narrowed(codes + first, E4m3::encode(scaled));
    } else {
      const Words nibbles = E2m1::encode(scaled);
      for (int i = 0; i < kLanes; i += 2) codes[(first + i) / 2] = nibbles[i] | nibbles[i + 1] << 4;
    }
  }

  template <int kFormat>
  static Floats read_codes(const uint8_t* codes, int first) {
    if constexpr (kFormat == NINFER_KV_NVFP4) return decode_e2m1(load_nibbles(codes + first / 2));
    const Words top_bytes = load_widened(codes + first) << 24;
    return kFormat == NINFER_KV_FP8 ? decode_e4m3(top_bytes) : __builtin_convertvector(Ints(top_bytes) >> 24, Floats);
  }

  template <int kFormat>
  void read_scaled(int first_token, int count, float* __restrict vectors) const {
    const int run = kFormat == NINFER_KV_NVFP4 ? kv_group(kFormat, 0) : group_, groups = size_ / run;
    for (int token = first_token; token < first_token + count; token++) {
      const uint8_t* codes = codes_of(token);
      for (int group = 0; group < groups; group++) {
        const float scale = read_scale(kFormat, token, group);
        for (int i = 0; i < run; i += kLanes, vectors += kLanes) {
          store(vectors, read_codes<kFormat>(codes, group * run + i) * scale);
        }
      }
    }
  }

  uint8_t* const memory_;
  const int format_, size_, group_;
};

}  // namespace ninfer::cpu::NINFER_ISA
