// Plans the streaming matmul: the rows of each pass, each matrix's blocks, and the depth of the ring.
#include <algorithm>
#include <bit>
#include <span>

#include "matmul_stream.cuh"

namespace ninfer::cuda {
namespace {

using namespace streaming;

// A block takes all the shared memory there is, but for a guest's. That also keeps two of them off one multiprocessor,
// where they would run at half speed and hold up the whole grid.
int ring_bytes(const Gpu& gpu, int groups) {
  const int left = groups == 1 && gpu.features.warpgroup_mma ? kGuestSharedBytes + 1024 : 0;
  return (gpu.shared_bytes_per_block - left - sizeof(Control)) / 1024 * 1024;
}

Part& largest_of(std::span<Part> parts) {
  return *std::ranges::max_element(parts, {}, [](const Part& part) { return part.layout.steps_bytes(); });
}

// A small matrix is bound by latency. Slices that each stay within a panel end sooner, even with some blocks left out.
int blocks_for(const Part& part, int blocks) {
  constexpr int kLongSlice = 14;  // steps
  const int fewer = blocks / part.layout.panels() * part.layout.panels();
  return part.steps < kLongSlice * blocks && fewer * 10 >= blocks * 7 ? fewer : blocks;
}

// Shares the blocks among the joined matrices by their bytes.
std::vector<Part> divide(const NinferMatmul& op, int blocks) {
  constexpr int kFewestSteps = 4;  // below this, exchanging sums takes longer than making them
  std::vector<Part> parts(op.weight_count);
  int64_t bytes = 0;
  for (int i = 0, column = 0; i < op.weight_count; column += op.weights[i++].outputs) {
    const MatrixLayout layout(op.weights[i]);
    parts[i] = {
        .layout = layout, .format = op.weights[i].format, .outputs = op.weights[i].outputs, .first_column = column};
    parts[i].steps = layout.panels() * layout.steps_across();
    bytes += layout.steps_bytes();
  }
  // Rounding up favours the small parts, and the largest pays for it.
  Part& largest = largest_of(parts);
  largest.slices = parts.size() == 1 ? blocks_for(largest, blocks) : blocks;
  for (Part& part : parts) {
    if (&part != &largest) largest.slices -= part.slices = ceil_div(part.layout.steps_bytes() * blocks, bytes);
  }
  for (int used = 0; Part& part : parts) {
    part.first_slice = used;
    used += part.slices = std::clamp(part.slices, 1, ceil_div(part.steps, kFewestSteps));
  }
  return parts;
}

template <int kGroups>
auto kernel_for(const Gpu& gpu) {
  return gpu.features.warpgroup_mma ? stream_matmul<kGroups, true> : stream_matmul<kGroups, false>;
}

std::function<void(const FirstReads& next)> plan_pass(Gpu& gpu, const NinferMatmul& op,
                                                      const std::vector<Part>& parts) {
  const int groups = std::bit_ceil(unsigned(ceil_div(op.rows, 8)));
  Launch launch{.bulk_copies = gpu.features.bulk_copies,
                .ring_bytes = ring_bytes(gpu, groups),
                .exchange = static_cast<uint4*>(gpu.matmul_exchange),
                .op = op};
  if (launch.bulk_copies) launch.x_map = map_x(op, groups * 8);
  for (size_t i = 0; i < parts.size(); i++) {
    launch.parts[i] = parts[i];
    launch.parts[i].stage_bytes = stage_bytes(parts[i].layout, groups);
    launch.parts[i].stages = stages_that_fit(launch.ring_bytes, launch.parts[i].stage_bytes);
  }
  const auto choose = groups == 1   ? kernel_for<1>
                      : groups == 2 ? kernel_for<2>
                      : groups == 4 ? kernel_for<4>
                                    : kernel_for<8>;
  const Kernel kernel(gpu, choose(gpu), kThreads, launch.ring_bytes + sizeof(Control));
  return [=, blocks = parts.back().first_slice + parts.back().slices](const FirstReads& next) mutable {
    launch.next = next;
    kernel(blocks, launch);
  };
}

}  // namespace

int64_t matmul_exchange_bytes(const Gpu& gpu) {
  return int64_t(gpu.multiprocessors + NINFER_MAX_JOINED) * kMostRows * kPanelRows * sizeof(float);
}

int streamed_rows(const Gpu& gpu, const NinferMatmul& op) {
  int rows = kMostRows;
  for (const NinferMatrix& matrix : std::span(op.weights, op.weight_count)) {
    if (matrix.group) rows = std::min(rows, kMostScaledRows);
    // In 99 KB, 64 rows and a BF16 matrix leave no stage for each team.
    if (!stages_that_fit(ring_bytes(gpu, rows / 8), stage_bytes(MatrixLayout(matrix), rows / 8))) rows /= 2;
  }
  return rows;
}

Task plan_streaming_matmul(Gpu& gpu, const NinferMatmul& op) {
  std::vector<Part> parts = divide(op, gpu.multiprocessors);
  const int pass_rows = streamed_rows(gpu, op);
  std::vector<std::function<void(const FirstReads&)>> passes;
  for (int first = 0; first < op.rows; first += pass_rows)
    passes.push_back(plan_pass(gpu, some_rows(op, first, pass_rows), parts));

  const Part& largest = largest_of(parts);
  return {.run =
              [passes = std::move(passes), &gpu](void*) {
                for (const auto& pass : passes) pass(&pass == &passes.back() ? gpu.upcoming : FirstReads{});
              },
          .first_reads = {largest.layout.steps(), largest.layout.step_bytes(), largest.steps, largest.slices}};
}

}  // namespace ninfer::cuda
