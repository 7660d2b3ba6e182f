#include "memory.h"

#include <sys/mman.h>

#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>

namespace ninfer::cpu {
namespace {

int64_t meminfo_bytes(const std::string& key) {
  std::ifstream file("/proc/meminfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return std::stoll(line.substr(key.size())) * 1024;
  }
  return 0;
}

}  // namespace

MemorySize memory_size() { return {meminfo_bytes("MemTotal:"), meminfo_bytes("MemAvailable:")}; }

void* map_pages(int64_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "cannot allocate " + std::to_string(bytes) + " bytes");
  }
  madvise(memory, bytes, MADV_HUGEPAGE);  // only advice: weights stream faster with fewer TLB misses
  return memory;
}

void unmap_pages(void* memory, int64_t bytes) { munmap(memory, bytes); }

}  // namespace ninfer::cpu
