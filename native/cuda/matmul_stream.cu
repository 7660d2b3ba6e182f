// y = epilogue(x * W^T) for packed W and up to 64 rows of x.
//
// Bound:    memory. Each weight byte is read once.
// Mapping:  W is the A operand, so rows 1 to 8 cost the same. A step is 128 columns of a panel of 128 outputs, and the
//           blocks take equal runs of all the steps, whatever the shape. One warp fetches W into a ring, one fetches x,
//           and eight multiply. The block with a panel's first step adds the others' sums, in order, and ends it.
// Ordering: the ring fills with W before wait_for_inputs(). The next kernel is let in when the last W has been asked
//           for, so that its own ring fills while this kernel ends, and the memory bus never rests.
// Promise:  a row's result depends neither on the other rows nor on their number.
#include <cudaTypedefs.h>

#include <algorithm>
#include <cstdlib>

#include "matmul_epilogue.cuh"
#include "warpgroup.cuh"

namespace ninfer::cuda {
namespace {

constexpr int kMostRows = 64;
constexpr int kStepColumns = kColumnPadding;
constexpr int kStepTiles = kStepColumns / kTileColumns;
constexpr int kMultiplyingThreads = kPanelTiles * kWarp;
constexpr int kThreads = kMultiplyingThreads + 2 * kWarp;
constexpr int kMostStages = 16;
constexpr int kXRowBytes = kTileColumns * sizeof(NinferBf16);

int tune(const char* name, int fallback) { const char* v = getenv(name); return v ? atoi(v) : fallback; }

// One of the joined matrices, and the slices that share it.
struct Part {
  MatrixLayout layout;
  int format;
  int outputs;
  int first_column;
  int first_slice;
  int slices;

  __host__ __device__ int steps_per_panel() const { return layout.tiles_across() / kStepTiles; }
  __host__ __device__ int steps() const { return layout.panels() * steps_per_panel(); }
  __device__ int first_step(int slice) const { return uint32_t(steps()) * (slice - first_slice) / slices; }
};

struct Launch {
  CUtensorMap x_map;  // with bulk copies
  NinferMatmul op;
  Part parts[NINFER_MAX_JOINED];
  uint4* exchange;
  int ring_bytes;
  bool bulk_copies;
  int lead;
};

template <int kGroups>
struct Control {
  Barrier filled[kMostStages];
  Barrier emptied[kMostStages];
  EpilogueMemory<kGroups> epilogue;
};

// A warp's place in the ring. A stage is a step's x, as swizzled tiles of [rows, 64 columns], and then its W.
template <class Format, int kGroups>
class Ring {
 public:
  static constexpr int kXTileBytes = kGroups * 8 * kXRowBytes;
  static constexpr int kXBytes = kStepTiles * kXTileBytes;
  static constexpr int kWeightBytes = kStepTiles * kPanelTiles * Tile<Format>::kBytes;
  static constexpr int kStageBytes = kXBytes + kWeightBytes;
  static_assert(kStageBytes % 1024 == 0, "the swizzle is a function of the address");

  __device__ Ring(uint8_t* memory, int bytes, Control<kGroups>& control)
      : memory_(memory), control_(control), stages_(min(bytes / kStageBytes, kMostStages)) {}

  __device__ uint8_t* x_tile(int tile) const { return memory_ + stage_ * kStageBytes + tile * kXTileBytes; }
  __device__ uint8_t* weights() const { return x_tile(kStepTiles); }
  __device__ Barrier& filled() const { return control_.filled[stage_]; }

  __device__ void wait_until_filled() const { filled().wait(lap_); }
  __device__ void wait_until_emptied() const { control_.emptied[stage_].wait(lap_ ^ 1); }

  __device__ void mark_emptied() const {
    __syncwarp();
    if (lane_index() == 0) control_.emptied[stage_].arrive();
  }

  __device__ void advance() {
    if (++stage_ == stages_) stage_ = 0, lap_ ^= 1;
  }

 private:
  uint8_t* memory_;
  Control<kGroups>& control_;
  int stages_;
  int stage_ = 0;
  int lap_ = 0;
};

// Sums on their way between blocks. Each word is its own flag: all ones is a NaN that no sum can be, and the reader
// puts it back. That takes one trip through L2, where a counter and its fences would take three.
template <int kGroups>
class Exchange {
 public:
  __device__ explicit Exchange(uint4* memory) : memory_(memory + threadIdx.x) {}

  __device__ void send(int slice, const float (&sums)[kGroups][4]) const {
#pragma unroll
    for (int g = 0; g < kGroups; g++) {
      store_relaxed(place(slice, g), {__float_as_uint(sums[g][0]), __float_as_uint(sums[g][1]),
                                      __float_as_uint(sums[g][2]), __float_as_uint(sums[g][3])});
    }
  }

  __device__ void add_from(int first_slice, int end_slice, float (&sums)[kGroups][4]) const {
    constexpr int kSlicesAtOnce = kGroups < 4 ? 4 / kGroups : 1, kGroupsAtOnce = kGroups < 4 ? kGroups : 4;
#pragma unroll
    for (int first_group = 0; first_group < kGroups; first_group += kGroupsAtOnce) {
      for (int slice = first_slice; slice < end_slice; slice += kSlicesAtOnce) {
        const auto place_of = [&](int i) { return place(slice + i / kGroupsAtOnce, first_group + i % kGroupsAtOnce); };
        const auto wanted = [&](int i) { return slice + i / kGroupsAtOnce < end_slice; };
        uint4 words[4];
        for (uint32_t highest = kEmpty; highest == kEmpty;) {
#pragma unroll
          for (int i = 0; i < 4; i++) words[i] = wanted(i) ? load_relaxed(place_of(i)) : uint4{};
          highest = 0;
#pragma unroll
          for (const uint4& w : words) highest = max(highest, max(max(w.x, w.y), max(w.z, w.w)));
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
          float(&sum)[4] = sums[first_group + i % kGroupsAtOnce];
          sum[0] += __uint_as_float(words[i].x), sum[1] += __uint_as_float(words[i].y);
          sum[2] += __uint_as_float(words[i].z), sum[3] += __uint_as_float(words[i].w);
          if (wanted(i)) store_relaxed(place_of(i), {kEmpty, kEmpty, kEmpty, kEmpty});
        }
      }
    }
    __syncwarp();
  }

 private:
  static constexpr uint32_t kEmpty = 0xFFFFFFFF;

  __device__ uint4* place(int slice, int group) const { return memory_ + (slice * kGroups + group) * kMultiplyingThreads; }

  uint4* memory_;
};

// One block's run of steps.
template <class Format, int kGroups, bool kWarpgroups>
class Slice {
  using Stages = Ring<Format, kGroups>;

 public:
  __device__ Slice(const Launch& launch, const Part& part, int slice, uint8_t* memory, Control<kGroups>& control)
      : launch_(launch),
        part_(part),
        control_(control),
        ring_(memory, launch.ring_bytes, control),
        slice_(slice),
        begin_(part.first_step(slice)),
        end_(part.first_step(slice + 1)) {}

  __device__ void fetch_weights() {
    if (launch_.bulk_copies && lane_index() != 0) return;
    const uint64_t policy = evict_first_policy();
    for (int step = begin_; step < end_; step++, ring_.advance()) {
      const uint8_t* source = part_.layout.tiles() + int64_t(step) * Stages::kWeightBytes;
      if (step >= end_ - launch_.lead) let_next_kernel_start();
      ring_.wait_until_emptied();
      if (launch_.bulk_copies) {
        ring_.filled().arrive_expecting(Stages::kWeightBytes);
        copy_bulk(ring_.weights(), source, Stages::kWeightBytes, ring_.filled(), policy);
      } else {
#pragma unroll 6
        for (int at = lane_index() * 16; at < Stages::kWeightBytes; at += kWarp * 16) {
          copy_async(ring_.weights() + at, source + at);
        }
        ring_.filled().arrive_after_copies();
      }
    }
    let_next_kernel_start();
    outlast_copies();
  }

  __device__ void fetch_x() {
    if (launch_.bulk_copies) {
      if (lane_index() != 0) return;
      prefetch_tensor_map(launch_.x_map);
    }
    const int columns = part_.steps_per_panel() * kStepColumns;
    int column = begin_ % part_.steps_per_panel() * kStepColumns;
    wait_for_inputs();
    for (int step = begin_; step < end_; step++, ring_.advance()) {
      ring_.wait_until_emptied();
      if (launch_.bulk_copies) ring_.filled().arrive_expecting(Stages::kXBytes);
#pragma unroll
      for (int tile = 0; tile < kStepTiles; tile++, column += kTileColumns) {
        if (launch_.bulk_copies) {
          copy_box(ring_.x_tile(tile), launch_.x_map, column, 0, ring_.filled());
        } else {
          copy_x_tile(ring_.x_tile(tile), column);
        }
      }
      if (!launch_.bulk_copies) ring_.filled().arrive_after_copies();
      if (column == columns) column = 0;
    }
    outlast_copies();
  }

  __device__ void multiply() {
    const int per_panel = part_.steps_per_panel();
    int panel = begin_ / per_panel;
    wait_for_inputs();
    find_norm_factors();
    for (int step = begin_; step < end_; panel++) {
      const bool opened_here = step == panel * per_panel;
      const int panel_end = (panel + 1) * per_panel;
      int end_slice = slice_ + 1;
      while (opened_here && part_.first_step(end_slice) < panel_end) end_slice++;

      float sums[kGroups][4] = {};
      for (const int stop = min(end_, panel_end); step < stop; step++, ring_.advance()) {
        ring_.wait_until_filled();
        multiply_step(sums);
        ring_.mark_emptied();
      }

      const Exchange<kGroups> exchange(launch_.exchange);
      if (opened_here) {
        const PanelEpilogue<kGroups> epilogue(launch_.op, part_.layout.row_scales(), part_.outputs, part_.first_column,
                                              panel);
        exchange.add_from(slice_ + 1, end_slice, sums);
        epilogue.apply(sums, control_.epilogue);
      } else {
        exchange.send(slice_, sums);
      }
    }
  }

 private:
  __device__ void copy_x_tile(uint8_t* tile, int first_column) const {
    const NinferMatmul& op = launch_.op;
    const int width = op.weights[0].inputs, chunk = lane_index() % 8, column = first_column + chunk * 8;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; i++) {
      const int row = 4 * i + lane_index() / 8;
      const bool present = row < op.rows && column < width;
      copy_async(tile + row * kXRowBytes + swizzled_chunk(row, chunk) * 16, op.x + (present ? row * width + column : 0),
                 present);
    }
  }

  // A thread may not end before its own asynchronous copies.
  __device__ static void outlast_copies() {
    commit_copies();
    wait_for_copies<0>();
  }

  __device__ void find_norm_factors() const {
    float factors[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; g++) factors[g] = norm_factor(launch_.op, min(g * 8 + warp_index(), launch_.op.rows - 1));
#pragma unroll
    for (int g = 0; g < kGroups; g++) {
      if (lane_index() == 0) control_.epilogue.norm_factors[g * 8 + warp_index()] = factors[g];
    }
    sync_first_threads<kMultiplyingThreads>();
  }

  __device__ __forceinline__ void multiply_step(float (&sums)[kGroups][4]) const {
    uint32_t weights[kStepTiles][4][4];
#pragma unroll
    for (int tile = 0; tile < kStepTiles; tile++) {
      Tile<Format>::decode(weights[tile], ring_.weights() + (tile * kPanelTiles + warp_index()) * Tile<Format>::kBytes);
    }
    if constexpr (kWarpgroups) {
      warpgroup::begin_batch();
#pragma unroll
      for (int k = 0; k < 4 * kStepTiles; k++) {
        warpgroup::mma(sums, weights[k / 4][k % 4], warpgroup::describe(ring_.x_tile(k / 4), k % 4 * 16));
      }
      warpgroup::finish_batch(sums);
    } else {
      const int row = lane_index() % 8;
#pragma unroll
      for (int k = 0; k < 4 * kStepTiles; k += 2) {
        const uint8_t* x_row = ring_.x_tile(k / 4) + row * kXRowBytes + swizzled_chunk(row, k % 4 * 2 + lane_index() / 8) * 16;
#pragma unroll
        for (int g = 0; g < kGroups; g++) {
          uint32_t x[4];
          load_matrices(x, x_row + g * 8 * kXRowBytes);
          mma(sums[g], weights[k / 4][k % 4], x[0], x[1]);
          mma(sums[g], weights[k / 4][k % 4 + 1], x[2], x[3]);
        }
      }
    }
  }

  const Launch& launch_;
  const Part& part_;
  Control<kGroups>& control_;
  Stages ring_;
  int slice_;
  int begin_;
  int end_;
};

template <int kGroups, bool kWarpgroups>
__global__ void __launch_bounds__(kThreads, kGroups == 1 ? 3 : 2) stream_matmul(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& control = *reinterpret_cast<Control<kGroups>*>(memory + launch.ring_bytes);
  if (threadIdx.x < kMostStages) {
    control.filled[threadIdx.x].init(launch.bulk_copies ? 2 : 2 * kWarp);
    control.emptied[threadIdx.x].init(kPanelTiles);
    fence_async_proxy();
  }
  __syncthreads();

  // A block waits for later slices, so those go to the blocks that start first.
  const int index = gridDim.x - 1 - blockIdx.x;
  const Part* part = launch.parts;
  while (index >= part->first_slice + part->slices) part++;
  with_format(part->format, [&](auto format) {
    Slice<decltype(format), kGroups, kWarpgroups> slice(launch, *part, index, memory, control);
    const int warp = __shfl_sync(kAllLanes, warp_index(), 0);  // tells the compiler that warps do not diverge here
    if (warp < kPanelTiles) {
      slice.multiply();
    } else if (warp == kPanelTiles) {
      slice.fetch_weights();
    } else {
      slice.fetch_x();
    }
  });
}

// Shares the blocks among the joined matrices by their bytes. Returns how many were used.
int divide(const NinferMatmul& op, int blocks, Part (&parts)[NINFER_MAX_JOINED]) {
  constexpr int kFewestSteps = 4;  // below this, exchanging sums takes longer than making them
  int64_t bytes = 0;
  for (int i = 0, column = 0; i < op.weight_count; column += op.weights[i++].outputs) {
    parts[i] = {MatrixLayout(op.weights[i]), op.weights[i].format, op.weights[i].outputs, column, 0, 0};
    bytes += parts[i].layout.tiles_bytes();
  }
  // Rounding up favours the small parts, and the largest pays for it.
  Part* const end = parts + op.weight_count;
  Part* const largest = std::max_element(
      parts, end, [](const Part& a, const Part& b) { return a.layout.tiles_bytes() < b.layout.tiles_bytes(); });
  int spare = blocks;
  for (Part* part = parts; part < end; part++) {
    if (part != largest) spare -= part->slices = ceil_div(part->layout.tiles_bytes() * blocks, bytes);
  }
  largest->slices = spare;
  int used = 0;
  for (Part* part = parts; part < end; used += part++->slices) {
    part->first_slice = used;
    part->slices = std::clamp(part->slices, 1, ceil_div(part->steps(), kFewestSteps));
  }
  return used;
}

CUtensorMap map_x(const NinferMatmul& op, int box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "find the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t width = op.weights[0].inputs;
  const cuuint64_t size[] = {width, cuuint64_t(op.rows)}, row_bytes[] = {width * sizeof(NinferBf16)};
  const cuuint32_t box[] = {kTileColumns, cuuint32_t(box_rows)}, every_element[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, const_cast<NinferBf16*>(op.x), size, row_bytes, box,
             every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA could not describe a matmul's activations");
  }
  return map;
}

template <int kGroups>
std::function<void()> plan_pass(Gpu& gpu, const NinferMatmul& op) {
  // Half a multiprocessor, less the kilobyte that CUDA keeps for each block, leaves room for the next kernel.
  // A ring must hold two stages of any format, even if that costs the room.
  constexpr int kFewestBytes = 2 * Ring<Bf16, kGroups>::kStageBytes + sizeof(Control<kGroups>);
  static_assert(kFewestBytes <= kPortableSharedBytes);
  const int shared_bytes = tune("T_RING", 0) ? tune("T_RING", 0) * 1024 :
      std::clamp(gpu.shared_bytes_per_multiprocessor / 2 - 1024, kFewestBytes, kPortableSharedBytes);

  Launch launch{};
  launch.op = op;
  launch.exchange = static_cast<uint4*>(gpu.matmul_exchange);
  launch.ring_bytes = (shared_bytes - sizeof(Control<kGroups>)) / 1024 * 1024;
  launch.bulk_copies = gpu.features.bulk_copies && tune("T_BULK", 1);
  launch.lead = tune("T_LEAD", 0);
  if (launch.bulk_copies) launch.x_map = map_x(op, kGroups * 8);
  const int blocks = divide(op, gpu.multiprocessors * tune("T_BLOCKS", 1), launch.parts);
  const bool wg = gpu.features.warpgroup_mma && kGroups >= tune("T_WG", 2);
  const Kernel kernel(gpu, wg ? stream_matmul<kGroups, true> : stream_matmul<kGroups, false>, kThreads, shared_bytes);
  return [=] { kernel(blocks, launch); };
}

NinferMatmul rows_from(NinferMatmul op, int64_t first) {
  const int inputs = op.weights[0].inputs, outputs = op.weights[0].outputs;
  op.rows = std::min<int>(op.rows - first, kMostRows);
  op.x += first * inputs;
  if (op.squares) op.squares += first * squares_per_row(inputs);
  if (op.epilogue == NINFER_ADD_RESIDUAL) {
    op.residual.values += first * outputs;
    op.residual.normed.values += first * outputs;
    op.residual.normed.squares += first * squares_per_row(outputs);
  } else {
    const int64_t element_bytes = op.epilogue == NINFER_STORE_FP32 ? sizeof(float) : sizeof(NinferBf16);
    op.out = advance_bytes(op.out, first * op.out_stride * element_bytes);
  }
  return op;
}

}  // namespace

int64_t matmul_exchange_bytes(const Gpu& gpu) {
  return int64_t(2 * gpu.multiprocessors + NINFER_MAX_JOINED) * kMostRows * kPanelRows * sizeof(float);
}

Task plan_streaming_matmul(Gpu& gpu, const NinferMatmul& op) {
  std::vector<std::function<void()>> passes;
  for (int first = 0; first < op.rows; first += kMostRows) {
    const NinferMatmul pass = rows_from(op, first);
    const auto planner = pass.rows <= 8 ? plan_pass<1> : pass.rows <= 16 ? plan_pass<2> : pass.rows <= 32 ? plan_pass<4> : plan_pass<8>;
    passes.push_back(planner(gpu, pass));
  }
  return {0, [passes = std::move(passes)](void*) {
            for (const auto& pass : passes) pass();
          }};
}

}  // namespace ninfer::cuda
