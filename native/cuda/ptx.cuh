// Names for the PTX instructions that the kernels use on every chip. Hopper's own are in warpgroup.cuh.
#pragma once

#include <cuda.h>
#include <stdint.h>

#if __CUDA_ARCH__ >= 900
#define NINFER_SINCE_SM90(...) __VA_ARGS__
#else
#define NINFER_SINCE_SM90(...)
#endif

namespace ninfer::cuda {

// ---- Overlapping launches: see gpu.cuh ----

__device__ __forceinline__ void wait_for_inputs() {
  NINFER_SINCE_SM90(asm volatile("griddepcontrol.wait;" :: : "memory"));
}

// The next kernel starts once one thread of every block has said this.
__device__ __forceinline__ void let_next_kernel_start() {
  NINFER_SINCE_SM90(asm volatile("griddepcontrol.launch_dependents;"));
}

// The opening of a kernel that has nothing to fetch early.
__device__ __forceinline__ void begin_kernel() {
  let_next_kernel_start();
  wait_for_inputs();
}

// ---- Asynchronous copies, 16 bytes a thread ----

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Writes zeros, and reads nothing, unless `present`.
__device__ __forceinline__ void copy_async(void* target, const void* source, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(present ? 16 : 0)
               : "memory");
}

// For data that is read once, and should not push anything else out of L2.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void prefetch(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeftInFlight>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeftInFlight) : "memory");
}

// ---- Barriers ----

// __syncthreads() for the kThreads threads that name the same one of the block's 16 hardware barriers.
template <int kThreads>
__device__ __forceinline__ void sync_threads(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// What a whole warp counts for at a barrier where one lane speaks for it. racecheck does not see that __syncwarp() lets
// it do so, and reports every other lane; so a build for that tool has them all arrive, which is slower.
#ifdef NINFER_RACECHECK
constexpr int kWarpArrivals = 32;
#else
constexpr int kWarpArrivals = 1;
#endif

// A barrier in shared memory. A phase ends when its arrivals, and the bytes that they announced, are all in.
class Barrier {
 public:
  // The lanes of a warp take turns at this, slowly, so many barriers are best set up by as many warps.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Without a branch, across which the compiler would not leave warpgroup MMAs running.
  __device__ void arrive_if(bool condition) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(address()),
                 "r"(int(condition))
                 : "memory");
  }

  // kWarpArrivals for a whole warp. The arrivals of its 32 lanes would be served one after another.
  __device__ void arrive_as_warp(bool condition = true) {
    __syncwarp();
    arrive_if(condition && (kWarpArrivals > 1 || threadIdx.x % 32 == 0));
  }

  // Arrives once this thread's earlier copy_async() calls have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void expect(int bytes) {
    NINFER_SINCE_SM90(asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory"));
  }

  __device__ void arrive_expecting(int bytes) {
    NINFER_SINCE_SM90(
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory"));
  }

  // A new barrier counts as having just ended a phase of parity 1.
  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define NINFER_POLL "mbarrier.try_wait"
#else
#define NINFER_POLL "mbarrier.test_wait"
#endif
    uint32_t ended;
    do {
      asm volatile("{ .reg .pred p; " NINFER_POLL ".parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(ended)
                   : "r"(address()), "r"(parity)
                   : "memory");
    } while (!ended);
#undef NINFER_POLL
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// ---- Bulk copies, issued by one thread: only where Features::bulk_copies ----

// Orders this thread's ordinary shared-memory accesses before those of the copy engine and of warpgroup MMAs.
__device__ __forceinline__ void fence_async_proxy() {
  NINFER_SINCE_SM90(asm volatile("fence.proxy.async.shared::cta;" :: : "memory"));
}

__device__ __forceinline__ void copy_bulk(void* target, const void* source, int bytes, Barrier& done, uint64_t policy) {
  NINFER_SINCE_SM90(asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
          shared_address(target)),
      "l"(source), "r"(bytes), "r"(done.address()), "l"(policy) : "memory"));
}

__device__ __forceinline__ void prefetch_bulk(const void* source, int bytes) {
  NINFER_SINCE_SM90(asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes)));
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  NINFER_SINCE_SM90(asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"));
}

__device__ __forceinline__ void copy_box(void* target, const CUtensorMap& map, int column, int row, Barrier& done) {
  NINFER_SINCE_SM90(asm volatile(
      "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          shared_address(target)),
      "l"(&map), "r"(column), "r"(row), "r"(done.address()) : "memory"));
}

// ---- Tensor cores ----
//
// Lane 4g + t holds, of an 8 x 8 BF16 matrix, columns 2t and 2t + 1 of row g. A 16 x 16 A operand is four of them: top
// left, bottom left, top right, bottom right. The sums of a 16 x 8 product are the same two columns of rows g and
// g + 8.

// Lanes 8i to 8i + 7 point at the rows of matrix i.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

// From sm_90 on.
__device__ __forceinline__ void store_matrices_transposed(void* row, const uint32_t (&matrices)[4]) {
  NINFER_SINCE_SM90(
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
                   "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3]) : "memory"));
}

__device__ __forceinline__ uint32_t transpose_matrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// sums[16, 8] += a[16, 16] * b[8, 16]^T
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
}

// ---- Global memory that another running block also uses ----

__device__ __forceinline__ uint4 load_relaxed(const uint4* source) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source)
               : "memory");
  return v;
}

__device__ __forceinline__ void store_relaxed(uint4* target, uint4 v) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace ninfer::cuda
