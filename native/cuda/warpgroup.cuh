// Hopper's asynchronous MMA, issued by four warps together: only where Features::warpgroup_mma.
//
// Each warp supplies 16 rows of A from registers and gets their sums, laid out as mma() in ptx.cuh has them. B is read
// from shared memory.
#pragma once

#include "ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define NINFER_ON_SM90A(...) __VA_ARGS__
#else
#define NINFER_ON_SM90A(...)
#endif

namespace ninfer::cuda::warpgroup {

// Describes 16 columns, from `column`, of a tile whose rows are 128 bytes, swizzled as swizzled_chunk() has it.
__device__ __forceinline__ uint64_t describe(const void* tile, int column) {
  constexpr uint64_t kSwizzle128 = 1ull << 62;
  constexpr uint64_t kEightRowsApart = uint64_t(8 * 128 / 16) << 32;
  return kSwizzle128 | kEightRowsApart | ((shared_address(tile) & 0x3FFFF) / 16 + column / 8);
}

// Registers that were written since the last batch must be declared before the next.
__device__ __forceinline__ void begin_batch() {
  NINFER_ON_SM90A(asm volatile("wgmma.fence.sync.aligned;" :: : "memory"));
}

template <int kGroups>
__device__ __forceinline__ void finish_batch(float (&sums)[kGroups][4]) {
  NINFER_ON_SM90A(asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" :: : "memory"));
  // The compiler must not use the sums before the wait.
#pragma unroll
  for (auto& group : sums) asm volatile("" : "+f"(group[0]), "+f"(group[1]), "+f"(group[2]), "+f"(group[3])::"memory");
}

// sums[64, 8 * kGroups] += a[64, 16] * b[8 * kGroups, 16]^T
template <int kGroups>
__device__ __forceinline__ void mma(float (&sums)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
#define NINFER_SUMS(g) "+f"(sums[g][0]), "+f"(sums[g][1]), "+f"(sums[g][2]), "+f"(sums[g][3])
#define NINFER_WGMMA(n, operands, ...)                                                              \
  NINFER_ON_SM90A(asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " operands \
                               ", 1, 1, 1, 0;" : __VA_ARGS__ : "r"(a[0]),                           \
                               "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)))
  if constexpr (kGroups == 1) {
    NINFER_WGMMA(8, "{%0,%1,%2,%3}, {%4,%5,%6,%7}, %8", NINFER_SUMS(0));
  } else if constexpr (kGroups == 2) {
    NINFER_WGMMA(16, "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12", NINFER_SUMS(0), NINFER_SUMS(1));
  } else if constexpr (kGroups == 4) {
    NINFER_WGMMA(32, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20", NINFER_SUMS(0),
                 NINFER_SUMS(1), NINFER_SUMS(2), NINFER_SUMS(3));
  } else {
    static_assert(kGroups == 8);
    NINFER_WGMMA(64,
                 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
                 "%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36",
                 NINFER_SUMS(0), NINFER_SUMS(1), NINFER_SUMS(2), NINFER_SUMS(3), NINFER_SUMS(4), NINFER_SUMS(5),
                 NINFER_SUMS(6), NINFER_SUMS(7));
  }
#undef NINFER_WGMMA
#undef NINFER_SUMS
}

}  // namespace ninfer::cuda::warpgroup
