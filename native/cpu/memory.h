// The host's memory: how much there is, and pages of it.
#pragma once

#include <cstdint>

namespace ninfer::cpu {

struct MemorySize {
  int64_t total_bytes;
  int64_t free_bytes;
};

// The whole machine's. The binding applies the limits of control groups.
MemorySize memory_size();

// Zeroed. A page costs nothing until it is touched.
void* map_pages(int64_t bytes);
void unmap_pages(void* memory, int64_t bytes);

}  // namespace ninfer::cpu
