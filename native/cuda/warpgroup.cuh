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

// Describes the first 16 columns of a tile whose rows are 128 bytes, swizzled as swizzled_chunk() has it.
__device__ __forceinline__ uint64_t describe(const void* tile) {
  constexpr uint64_t kSwizzle128 = 1ull << 62;
  constexpr uint64_t kEightRowsApart = uint64_t(8 * 128 / 16) << 32;
  return kSwizzle128 | kEightRowsApart | (shared_address(tile) & 0x3FFFF) / 16;
}

// The same for a tile of 8 x 8 matrices, 128 bytes each and not swizzled, with `across` of them in a row.
__device__ __forceinline__ uint64_t describe_matrices(const void* tile, int across) {
  constexpr uint64_t kMatrix = 128 / 16;
  return across * kMatrix << 32 | kMatrix << 16 | (shared_address(tile) & 0x3FFFF) / 16;
}

// Only the low word changes, which spares the compiler a carry.
__device__ __forceinline__ uint64_t advanced(uint64_t description, int bytes) {
  return description >> 32 << 32 | (uint32_t(description) + bytes / 16);
}

// Warpgroups of one block trade registers. Every thread of the warpgroup calls these.
template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  NINFER_ON_SM90A(asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters)));
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  NINFER_ON_SM90A(asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters)));
}

// Registers that were written since the last batch must be declared before the next.
__device__ __forceinline__ void begin_batch() {
  NINFER_ON_SM90A(asm volatile("wgmma.fence.sync.aligned;" :: : "memory"));
}

__device__ __forceinline__ void commit_batch() {
  NINFER_ON_SM90A(asm volatile("wgmma.commit_group.sync.aligned;" :: : "memory"));
}

template <int kLeftRunning = 0>
__device__ __forceinline__ void wait_for_batches() {
  NINFER_ON_SM90A(asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeftRunning) : "memory"));
}

// Keeps the compiler from moving any use of these registers past this point, into a batch.
template <int kGroups>
__device__ __forceinline__ void pin(float (&sums)[kGroups][4]) {
#pragma unroll
  for (auto& four : sums) asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])::"memory");
}

template <int kGroups>
__device__ __forceinline__ void pin(uint32_t (&operands)[kGroups][4]) {
#pragma unroll
  for (auto& four : operands) asm volatile("" : "+r"(four[0]), "+r"(four[1]), "+r"(four[2]), "+r"(four[3])::"memory");
}

template <int kGroups>
__device__ __forceinline__ void finish_batch(float (&sums)[kGroups][4]) {
  commit_batch();
  wait_for_batches();
  pin(sums);
}

// The sums of 1, 2, 4, 8, 9, 12 or 16 groups as operands, with the constraint c.
#define NINFER_GROUP(c, g) c(sums[g][0]), c(sums[g][1]), c(sums[g][2]), c(sums[g][3])
#define NINFER_SUMS_1(c) NINFER_GROUP(c, 0)
#define NINFER_SUMS_2(c) NINFER_SUMS_1(c), NINFER_GROUP(c, 1)
#define NINFER_SUMS_4(c) NINFER_SUMS_2(c), NINFER_GROUP(c, 2), NINFER_GROUP(c, 3)
#define NINFER_SUMS_8(c) \
  NINFER_SUMS_4(c), NINFER_GROUP(c, 4), NINFER_GROUP(c, 5), NINFER_GROUP(c, 6), NINFER_GROUP(c, 7)
#define NINFER_SUMS_9(c) NINFER_SUMS_8(c), NINFER_GROUP(c, 8)
#define NINFER_SUMS_12(c) NINFER_SUMS_9(c), NINFER_GROUP(c, 9), NINFER_GROUP(c, 10), NINFER_GROUP(c, 11)
#define NINFER_SUMS_16(c) \
  NINFER_SUMS_12(c), NINFER_GROUP(c, 12), NINFER_GROUP(c, 13), NINFER_GROUP(c, 14), NINFER_GROUP(c, 15)
#define NINFER_32_REGISTERS                                \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NINFER_48_REGISTERS NINFER_32_REGISTERS ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NINFER_64_REGISTERS NINFER_48_REGISTERS ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

enum Product {
  kAdded,
  kFirst,       // the sums start from it
  kTransposed,  // added, and by b[16, 64] as it is
};

// sums[64, 8 * kGroups] += a[64, 16] * b[8 * kGroups, 16]^T
template <Product kProduct = kAdded, int kGroups>
__device__ __forceinline__ void mma(float (&sums)[kGroups][4], const uint32_t (&a)[4], uint64_t b) {
#define NINFER_ISSUE(n, operands, flags, ...)                                               \
  NINFER_ON_SM90A(asm volatile("wgmma.mma_async.sync.aligned.m64n" #n                       \
                               "k16.f32.bf16.bf16 " operands flags:__VA_ARGS__ : "r"(a[0]), \
                               "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)))
#define NINFER_WGMMA(n, sums_with, operands)                                                     \
  if constexpr (kProduct == kAdded) NINFER_ISSUE(n, operands, ", 1, 1, 1, 0;", sums_with("+f")); \
  if constexpr (kProduct == kFirst) NINFER_ISSUE(n, operands, ", 0, 1, 1, 0;", sums_with("=f")); \
  if constexpr (kProduct == kTransposed) NINFER_ISSUE(n, operands, ", 1, 1, 1, 1;", sums_with("+f"))
  if constexpr (kGroups == 1) {
    NINFER_WGMMA(8, NINFER_SUMS_1, "{%0,%1,%2,%3}, {%4,%5,%6,%7}, %8");
  } else if constexpr (kGroups == 2) {
    NINFER_WGMMA(16, NINFER_SUMS_2, "{%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11}, %12");
  } else if constexpr (kGroups == 4) {
    NINFER_WGMMA(32, NINFER_SUMS_4, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20");
  } else if constexpr (kGroups == 8) {
    NINFER_WGMMA(64, NINFER_SUMS_8, "{" NINFER_32_REGISTERS "}, {%32,%33,%34,%35}, %36");
  } else if constexpr (kGroups == 9) {
    NINFER_WGMMA(72, NINFER_SUMS_9, "{" NINFER_32_REGISTERS ",%32,%33,%34,%35}, {%36,%37,%38,%39}, %40");
  } else if constexpr (kGroups == 12) {
    NINFER_WGMMA(96, NINFER_SUMS_12, "{" NINFER_48_REGISTERS "}, {%48,%49,%50,%51}, %52");
  } else {
    static_assert(kGroups == 16);
    NINFER_WGMMA(128, NINFER_SUMS_16, "{" NINFER_64_REGISTERS "}, {%64,%65,%66,%67}, %68");
  }
#undef NINFER_WGMMA
#undef NINFER_ISSUE
}

// sums[64, 64] = a[64, 16] * b[64, 16]^T, plus what they held if `adds`, with both operands in shared memory.
__device__ __forceinline__ void mma_shared(float (&sums)[8][4], uint64_t a, uint64_t b, bool adds) {
  NINFER_ON_SM90A(
      asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %34, 0;"
                   "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NINFER_32_REGISTERS
                   "}, %32, %33, adds, 1, 1, 0, 0; }" : NINFER_SUMS_8("+f") : "l"(a),
                   "l"(b), "r"(int(adds))));
}

#undef NINFER_64_REGISTERS
#undef NINFER_48_REGISTERS
#undef NINFER_32_REGISTERS
#undef NINFER_SUMS_16
#undef NINFER_SUMS_12
#undef NINFER_SUMS_9
#undef NINFER_SUMS_8
#undef NINFER_SUMS_4
#undef NINFER_SUMS_2
#undef NINFER_SUMS_1
#undef NINFER_GROUP

}  // namespace ninfer::cuda::warpgroup
