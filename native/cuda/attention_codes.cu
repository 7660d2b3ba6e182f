// Flash attention of up to 16 queries over quantized pages, within 99 KB of shared memory.
//
// Bound:   memory. Shared memory holds the codes as they are, and they are decoded on their way into mma.sync: with so
//          few queries, a decoded tile would cost more to write and read again than to multiply.
// Mapping: a block takes one item, with keys and values in turn in a ring of tiles. Each of its four warps has all
//          the queries, and 16 of a page's tokens. A lane decodes 8 columns of a token at a time, so the columns reach
//          the MMAs out of order.
#include "attention_item.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kWarps = kFetchThreads / kWarp;
constexpr int kWarpKeys = kPageTokens / kWarps;
constexpr int kStages = 4;

// After each token's codes. They spread over the banks what half a warp reads at once: 32 bytes each of four tokens,
// which are neighbours among the keys, and every second one among the values.
constexpr int kKeyPadding = 32, kValuePadding = 16;

// One head's keys, or its values, of a page.
template <int kHeadSize, int kPadding>
class CodeTile {
 public:
  // Starts the copy, by the whole block.
  __device__ __forceinline__ void fetch(int format, const uint8_t* block) {
    with_kv_format(format, [&]<class Format>(Format) {
      constexpr int kCodesBytes = kv_codes_bytes(Format::kFormat, kHeadSize), kTokenBytes = kCodesBytes / kPageTokens;
      const int own = threadIdx.x * sizeof(uint4);
#pragma unroll
      for (int at = 0; at < kCodesBytes; at += kFetchThreads * sizeof(uint4)) {
        copy_async(&codes_[at / kTokenBytes + own / kTokenBytes][own % kTokenBytes], block + at + own);
      }
      if (kCodesBytes + own < kv_bytes(Format::kFormat, kHeadSize))
        copy_async(scales_ + own, block + kCodesBytes + own);
    });
  }

  // The 8 columns from `first` + `own`, where `first` is a constant. With `mask` clear, they are zeros.
  template <class Format>
  __device__ __forceinline__ void decode(uint32_t (&pairs)[4], int token, int first, int own, uint32_t mask) const {
    constexpr int kBits = kv_code_bits(Format::kFormat), kGroup = kv_group(Format::kFormat, kHeadSize);
    const uint8_t* at = &codes_[token][first * kBits / 8 + own * kBits / 8];
    const uint2 codes =
        kBits == 8 ? *reinterpret_cast<const uint2*>(at) : uint2{*reinterpret_cast<const uint32_t*>(at)};
    const int group = first / kGroup + (kGroup < 64 ? own / kGroup : 0);
    const auto scale = reinterpret_cast<const typename Format::Scale*>(scales_)[group * kPageTokens + token];
    Format::decode(pairs, codes, Format::factor(scale) & mask);
  }

 private:
  alignas(16) uint8_t codes_[kPageTokens][kHeadSize + kPadding];
  uint8_t scales_[kv_bytes(NINFER_KV_NVFP4, kHeadSize) - kv_codes_bytes(NINFER_KV_NVFP4, kHeadSize)];  // it has most
};

template <int kHeadSize>
using KeyTile = CodeTile<kHeadSize, kKeyPadding>;
template <int kHeadSize>
using ValueTile = CodeTile<kHeadSize, kValuePadding>;

template <int kHeadSize>
union SharedMemory {
  struct {
    KeyTile<kHeadSize> keys[kStages / 2];
    ValueTile<kHeadSize> values[kStages / 2];
  } ring;
  WarpResults<kHeadSize, kWarps> results;
};

// The queries as A operands. Of every 32 columns, a lane has the 8 from 8t on.
template <int kHeadSize>
struct Queries {
  uint32_t operands[kHeadSize / 16][4];

  explicit __device__ __forceinline__ Queries(const Item& item) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int query = min(half * 8 + lane_index() / 4, item.queries() - 1);
      const uint4* own = reinterpret_cast<const uint4*>(item.query_rows(query)) + lane_index() % 4;
#pragma unroll
      for (int k = 0; k < kHeadSize / 16; k += 2) {
        const uint4 eight = own[2 * k];
        operands[k][half] = eight.x, operands[k][2 + half] = eight.y;
        operands[k + 1][half] = eight.z, operands[k + 1][2 + half] = eight.w;
      }
    }
  }
};

template <class Format, int kHeadSize>
__device__ __forceinline__ void score(float (&scores)[kWarpKeys / 8][4], const Queries<kHeadSize>& queries,
                                      const KeyTile<kHeadSize>& keys) {
#pragma unroll
  for (auto& four : scores) four[0] = four[1] = four[2] = four[3] = 0;
#pragma unroll
  for (int k = 0; k < kHeadSize / 16; k += 2) {
#pragma unroll
    for (int n = 0; n < kWarpKeys / 8; n++) {
      const int token = warp_index() * kWarpKeys + 8 * n + lane_index() / 4;
      uint32_t pairs[4];
      keys.template decode<Format>(pairs, token, 16 * k, lane_index() % 4 * 8, ~0u);
      mma(scores[n], queries.operands[k], pairs[0], pairs[1]);
      mma(scores[n], queries.operands[k + 1], pairs[2], pairs[3]);
    }
  }
}

// Of every 64 columns, a lane decodes the 8 from 8g on. So column 8n + c of those ends up as column n of sums[c].
template <class Format, int kHeadSize>
__device__ __forceinline__ void accumulate(float (&sums)[kHeadSize / 8][4], const uint32_t (&weights)[4],
                                           const ValueTile<kHeadSize>& values, KeyRange present) {
#pragma unroll
  for (int first = 0; first < kHeadSize; first += 64) {
    uint32_t pairs[4][4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int token = warp_index() * kWarpKeys + i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
      values.template decode<Format>(pairs[i], token, first, lane_index() / 4 * 8, present.mask(token));
    }
#pragma unroll
    for (int column = 0; column < 8; column++) {
      const int p = column / 2, halves = column % 2 ? 0x7632 : 0x5410;
      mma(sums[first / 8 + column], weights, pick_bytes(pairs[0][p], pairs[1][p], halves),
          pick_bytes(pairs[2][p], pairs[3][p], halves));
    }
  }
}

template <int kHeadSize>
__device__ __forceinline__ void store_in_column_order(const WarpAttention<kHeadSize, kWarpKeys>& warp,
                                                      WarpResults<kHeadSize, kWarps>& results) {
  warp.store_softmaxes(results);
#pragma unroll
  for (int chunk = 0; chunk < kHeadSize / 8; chunk += 4) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int row = warp_index() * 16 + i / 2 * 8 + lane_index() / 4;
      const int column = chunk / 8 * 64 + (lane_index() % 4 * 2 + i % 2) * 8 + chunk % 8;
      const auto* sums = warp.sums + chunk;
      store_floats<4>(&results.sums[row][column], {sums[0][i], sums[1][i], sums[2][i], sums[3][i]});
    }
  }
}

template <int kHeadSize>
__global__ void __launch_bounds__(kFetchThreads, 2) attend_to_codes(const __grid_constant__ AttentionLaunch launch) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<SharedMemory<kHeadSize>*>(memory);
  auto& ring = shared.ring;
  const NinferAttention& op = launch.op;
  let_next_kernel_start();
  __shared__ ItemPlace place;
  if (warp_index() == 0) place.find(launch);
  __syncthreads();
  const Item item(launch, place);
  if (item.queries() == 0 && blockIdx.x) return;  // which makes room for the next kernels
  item.prefetch_page(item.first_page());
  wait_for_inputs();
  if (item.queries() == 0) return;

  const auto start_keys = [&](int page) {
    if (page < item.end_page()) ring.keys[page & 1].fetch(op.key_format, item.keys(page));
    commit_copies();
  };
  const auto start_values = [&](int page) {
    if (page < item.end_page()) ring.values[page & 1].fetch(op.value_format, item.keys(page) + launch.op.key_bytes);
    commit_copies();
  };
  // Afterwards, every warp is also done with the tile before.
  const auto wait_for_tile = [] {
    wait_for_copies<kStages - 2>();
    __syncthreads();
  };
  start_keys(item.first_page());
  start_values(item.first_page());
  start_keys(item.first_page() + 1);

  const Queries<kHeadSize> queries(item);
  WarpAttention<kHeadSize, kWarpKeys> warp;
  for (int page = item.first_page(); page < item.end_page(); page++) {
    wait_for_tile();
    start_values(page + 1);
    with_kv_format(op.key_format,
                   [&]<class Format>(Format) { score<Format>(warp.scores, queries, ring.keys[page & 1]); });
    uint32_t weights[1][4];
    warp.weigh(weights, item, op, 0, page * kPageTokens + warp_index() * kWarpKeys);

    wait_for_tile();
    start_keys(page + 2);
    with_kv_format(op.value_format, [&]<class Format>(Format) {
      accumulate<Format, kHeadSize>(warp.sums, weights[0], ring.values[page & 1], item.present(page));
    });
  }
  __syncthreads();
  store_in_column_order(warp, shared.results);
  __syncthreads();
  item.write_merged<1>(shared.results);
}

}  // namespace

AttentionKernel attention_to_codes(Gpu& gpu, int head_size) {
  return with_head_size(head_size, [&](auto size) {
    constexpr int kSharedBytes = sizeof(SharedMemory<size()>);
    static_assert(kSharedBytes + sizeof(ItemPlace) <= kPortableSharedBytes);
    return AttentionKernel{Kernel(gpu, attend_to_codes<size()>, kFetchThreads, kSharedBytes), 16};
  });
}

}  // namespace ninfer::cuda
