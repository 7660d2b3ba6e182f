#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>

namespace ninfer::cpu {
namespace {

// The number after `key` in a file of "key number" lines, or with no key the file's only number.
std::optional<int64_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    int64_t number;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) return number;
  }
  return std::nullopt;
}

// What one version of control groups calls things.
struct Hierarchy {
  std::string controllers, root, limit, usage, cache_prefix;
};

void apply_limits(const Hierarchy& hierarchy, std::string group, MemorySize& size) {
  // Every ancestor's limit binds. A container may see its own group as the root, which this reaches too.
  for (group += '/'; !group.empty(); group.erase(group.rfind('/'))) {
    const std::string folder = hierarchy.root + group + '/';
    const auto limit = read_number(folder + hierarchy.limit);
    if (!limit) continue;
    int64_t used = read_number(folder + hierarchy.usage).value_or(0);
    // The page cache counts as usage, but gives way.
    for (const char* cache : {"active_file ", "inactive_file "}) {
      used -= read_number(folder + "memory.stat", hierarchy.cache_prefix + cache).value_or(0);
    }
    size.total_bytes = std::min(size.total_bytes, *limit);
    size.free_bytes = std::clamp<int64_t>(*limit - std::max<int64_t>(used, 0), 0, size.free_bytes);
  }
}

}  // namespace

MemorySize memory_size() {
  const auto system_bytes = [](const char* key) { return read_number("/proc/meminfo", key).value_or(0) * 1024; };
  MemorySize size{system_bytes("MemTotal:"), system_bytes("MemAvailable:")};
  const Hierarchy hierarchies[] = {
      {"::/", "/sys/fs/cgroup", "memory.max", "memory.current", ""},
      {":memory:/", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"},
  };
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    for (const Hierarchy& hierarchy : hierarchies) {
      if (line.find(hierarchy.controllers) != line.npos) apply_limits(hierarchy, line.substr(line.find('/')), size);
    }
  }
  return size;
}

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
