// One decoder for each weight format in the GPU's layout. cuda/formats.cuh says where the bits are.
//
// A decoder is made for kLanes rows of one tile. A *quarter* is 16 of its columns, and so two pairs of each share.
// pair(t, p) gives two columns, exactly; their weights are that * scale(p / 2) * kInputScale * the row's scale. `p` is
// a constant once the caller's loops are unrolled, and the compiler shares what two pairs have in common.
//
// The GPU decodes by way of subnormal numbers, which cost some CPUs a hundred cycles each. None is made here.
#pragma once

#include "minifloats.h"
#include "tiled_layout.h"

namespace ninfer::cpu::NINFER_ISA::tiled {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// kLanes rows of a tile.
struct Strip {
  const uint8_t* tile() const { return step + layout.tile_offset(across, down); }
  int group_place(int quarter) const { return layout.group_place(across * kTileColumns + 16 * quarter, down) + place; }

  template <class Scale>
  const Scale* scales(int quarter) const {
    return reinterpret_cast<const Scale*>(step + layout.scales_offset) + group_place(quarter);
  }

  const Layout& layout;
  const uint8_t* step;
  int across, down;
  int place;  // of the first row, in the order that they are stored in
};

struct Columns {
  Floats even, odd;
};

inline Columns split_bf16(Words pairs) { return {Floats(pairs << 16), Floats(pairs & 0xFFFF0000)}; }
inline Words rotate_right(Words words, int count) { return words >> count | words << (32 - count) % 32; }

// The bits of `mask` from `a`, and the others from `b`.
inline Words merge(uint32_t mask, Words a, Words b) {
#ifdef __AVX512F__
  return Words(_mm512_ternarylogic_epi32(__m512i(b), __m512i(a), _mm512_set1_epi32(mask), 0xD8));
#else
  return (a & mask) | (b & ~mask);
#endif
}

// The low halves of all the lanes, and then the high ones.
inline Words sort_halves(Words words) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  constexpr Bytes kOrder = tabulate<Bytes>([](int i) { return i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2; });
  return Words(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(__m256i(words), __m256i(kOrder)), 0xD8));
#else
  constexpr Shorts kOrder = tabulate<Shorts>([](int i) { return i % kLanes * 2 + i / kLanes; });
  return Words(__builtin_shuffle(Shorts(words), kOrder));
#endif
}

inline Words min_halves(Words a, Words b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_min_epi16(__m256i(a), __m256i(b)));
#else
  return Words(Shorts(a) < Shorts(b) ? Shorts(a) : Shorts(b));
#endif
}

// What a decoder has unless it says otherwise.
template <int kBits>
struct Decoder : Shares<kBits> {
  static constexpr float kInputScale = 1;  // which x gets before it meets the codes

  explicit Decoder(const Strip& strip) : Shares<kBits>(strip.tile(), strip.place) {}
  Floats scale(int) const { return splat(1); }
};

struct Bf16 : Decoder<16> {
  using Decoder::Decoder;
  Columns pair(int t, int p) const { return split_bf16(words[p][t]); }
};

// An E4M3 code with its sign in bit 15 and the rest in bits 13-7 is the FP16 number code * 2^-8. The subnormals of FP16
// convert at full speed.
struct Fp8 : Decoder<8> {
  explicit Fp8(const Strip& strip) : Decoder(strip) {
    if (strip.layout.groups) scale_ *= load(strip.scales<float>(0));
  }

  Floats scale(int) const { return scale_; }

  Columns pair(int t, int p) const {
    const Words word = sort_halves(words[p / 2][t]);
    const Words halves = p % 2 ? merge(0x07800780, word << 7, merge(0x80008000, word << 4, word >> 1)) & 0xBF80BF80
                               : merge(0x80008000, word, word << 3) & 0xBF80BF80;
    const auto* even = reinterpret_cast<const uint16_t*>(&halves);
    return {load_fp16(even), load_fp16(even + kLanes)};
  }

 private:
  Floats scale_ = splat(0x1p8f);
};

class Nvfp4 : public Decoder<4> {
 public:
#ifdef __AVX512F__
  // Brings each sign next to its magnitude, and looks the four bits up.
  Columns pair(int t, int p) const {
    static constexpr float kSignHighest[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    static constexpr float kLowBitThird[] = {0, 1, 2, 4, .5, 1.5, 3, 6, -0., -1, -2, -4, -.5, -1.5, -3, -6};
    constexpr int kFirstBits[] = {6, 0, 12, 3};
    const Words word = words[p / 4][t];
    const Words codes = p % 4 < 3 ? merge(0x82088208, rotate_right(word, 6), word) : merge(0x00600060, word >> 5, word);
    const Floats values = load(p % 4 < 3 ? kSignHighest : kLowBitThird);
    const int bit = kFirstBits[p % 4];
    return {__builtin_shuffle(values, codes >> bit), __builtin_shuffle(values, codes >> (bit + 16))};
  }

  static constexpr int kCodeExponent = 0;
#else
  // With its magnitude in bits 8-6, a code is the BF16 number code * 2^-126. Doubling that by integer arithmetic makes
  // it normal, and a large x keeps the products so.
  Columns pair(int t, int p) const {
    const Words word = words[p / 4][t];
    const Words placed = p % 4 == 0   ? word
                         : p % 4 == 1 ? word << 6
                         : p % 4 == 2 ? rotate_right(word, 6)
                                      : (word << 4 & 0x81808180) | (word >> 4 & 0x00400040);
    const Words codes = p % 4 == 3 ? placed : placed & 0x81C081C0;
    return split_bf16(codes + min_halves(placed & 0x01C001C0, Words{} + 0x00800080));
  }

  static constexpr float kInputScale = 0x1p64f;
  static constexpr int kCodeExponent = -125 + 64;
#endif

  explicit Nvfp4(const Strip& strip)
      : Decoder(strip), scales_(load_as<Words>(strip.tile() + kPieceBytes + 4 * strip.place)) {}

  // From E5M3 with a bias of 9. The row's scale is too large by 2^20.
  Floats scale(int quarter) const {
    const Words placed = rotate_right(scales_, quarter / 2 * 8 + (quarter % 2 ? 0 : 16));
    return Floats((placed & 0x0FF00000) + ((127 - 9 - 20 - kCodeExponent) << 23));
  }

 private:
  Words scales_;
};

// A code is converted from the top byte of its lane, which needs no extension of the sign, and so comes out too large
// by 2^24. Below 8 bits there is room to subtract the zero first, from several codes at once.
template <int kBits>
class Integer : public Decoder<kBits> {
 public:
  explicit Integer(const Strip& strip) : Decoder<kBits>(strip) {
    for (int half = 0; half < 2; half++) {
      scales_[half] = load_fp16(strip.scales<uint16_t>(2 * half)) * 0x1p-24f;
      Words zeros = Words{} + (1 << (kBits - 1));
      if (strip.layout.has_zeros)
        zeros = load_widened(strip.step + strip.layout.zeros_offset + strip.group_place(2 * half));
      zeros_[half] = kBits < 8 ? zeros * 0x01010101 : Words(to_floats((zeros - 128) << 24));
    }
  }

  Floats scale(int quarter) const { return scales_[quarter / 2]; }

  Columns pair(int t, int p) const {
    const int bit = p * kBits, left = 16 - bit % 16, byte = 8 % kBits ? 0 : bit % 16 / 8;
    Words codes = this->words[bit / 16][t] >> (bit % 16 - 8 * byte);
    if (left < kBits) codes = merge(((1 << left) - 1) * 0x00010001, codes, this->words[bit / 16 + 1][t] << left);
    const auto convert = [&](int index) {
      if constexpr (kBits == 8) return to_floats(raise_byte(codes ^ 0x80808080, index)) - Floats(zeros_[p / 4]);
      const Bytes counts = Bytes(codes & ((1u << kBits) - 1) * 0x01010101) - Bytes(zeros_[p / 4]);
      return to_floats(raise_byte(Words(counts), index));
    };
    return {convert(byte), convert(byte + 2)};
  }

 private:
  Floats scales_[2];
  Words zeros_[2];  // in every byte, or for 8 bits as floats
};

// Calls body.operator()<Format>() with the decoder of that format.
auto with_decoder(int format, auto body) {
  if (format == NINFER_NVFP4) return body.template operator()<Nvfp4>();
  if (format == NINFER_BF16) return body.template operator()<Bf16>();
  if (format == NINFER_INT4) return body.template operator()<Integer<4>>();
  if (format == NINFER_INT5) return body.template operator()<Integer<5>>();
  if (format == NINFER_INT6) return body.template operator()<Integer<6>>();
  if (format == NINFER_INT8) return body.template operator()<Integer<8>>();
  return body.template operator()<Fp8>();
}

}  // namespace ninfer::cpu::NINFER_ISA::tiled
