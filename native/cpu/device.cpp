// The CPU as a device: a queue whose thread leads a pool through the kernels of the best instruction set.
#include "../common/device.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "instruction_set.h"
#include "layout.h"
#include "memory.h"
#include "queue.h"
#include "thread_pool.h"

namespace ninfer::cpu {
namespace {

void copy_each(std::span<const NinferSpan> spans) {
  for (const NinferSpan& span : spans) std::memcpy(span.target, span.source, span.bytes);
}

class CpuEvent final : public Event {
 public:
  explicit CpuEvent(Queue& queue) : queue_(queue) {}

  void record() override {
    ticket_ = queue_.push([passed = passed_] { *passed = Clock::now(); });
  }

  void wait() override {
    queue_.wait(ticket_);
    queue_.check();
  }

  double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(*passed_ - *static_cast<const CpuEvent&>(earlier).passed_).count();
  }

 private:
  Queue& queue_;
  int64_t ticket_ = 0;
  std::shared_ptr<Clock::time_point> passed_ = std::make_shared<Clock::time_point>();  // may outlive the event
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const NinferDeviceOptions& options)
      : instructions_(best_instruction_set(options.portable)),
        pool_(std::max(options.processors, 1), {options.core_of_cpu, size_t(options.cpu_count)}) {}

  NinferDeviceInfo info() override {
    const MemorySize memory = memory_size();
    NinferDeviceInfo info{{}, 0, pool_.threads(), memory.total_bytes, memory.free_bytes, {}, false};
    std::snprintf(info.name, sizeof info.name, "%s", instructions_.device_name);
    return info;
  }

  void* allocate(NinferSpace, int64_t bytes) override { return map_pages(bytes); }

  void free(NinferSpace, void* memory, int64_t bytes) override {
    queue_.drain();
    unmap_pages(memory, bytes);
  }

  void upload(void* target, const void* source, int64_t bytes) override {
    // Weights wait their turn instead of being staged, or a fast reader would hold a second copy of the model.
    constexpr int64_t kMostStagedBytes = 4 << 20;
    if (bytes > kMostStagedBytes) queue_.drain();
    const char* first = static_cast<const char*>(source);
    if (queue_.idle()) {
      std::copy_n(first, bytes, static_cast<char*>(target));
    } else {
      queue_.push([target, staged = std::vector(first, first + bytes)] {
        std::ranges::copy(staged, static_cast<char*>(target));
      });
    }
  }

  void download(void* target, const void* source, int64_t bytes) override {
    queue_.drain();
    queue_.check();
    std::memcpy(target, source, bytes);
  }

  void fill(void* target, uint8_t value, int64_t bytes) override {
    queue_.push([=] { std::memset(target, value, bytes); });
  }

  void copy(std::span<const NinferSpan> spans) override {
    queue_.push([kept = std::vector(spans.begin(), spans.end())] { copy_each(kept); });
  }

  void transfer(Event* after, std::span<const NinferSpan> spans) override {
    if (after) after->wait();
    copy_each(spans);
  }

  void pin(void*, int64_t) override {}
  void unpin(void*) override {}

  std::unique_ptr<Event> create_event() override { return std::make_unique<CpuEvent>(queue_); }

  int64_t matrix_bytes(const NinferMatrix& matrix) const override {
    return ceil_div(matrix.outputs, kPanelRows) * panel_bytes(matrix);
  }

  Task plan(const Op& op) override { return instructions_.plan(op, pool_); }

  std::function<void()> link(std::vector<Task> tasks, void* scratch, bool) override {
    return [this, scratch, shared = std::make_shared<const std::vector<Task>>(std::move(tasks))] {
      queue_.push([scratch, shared] {
        for (const Task& task : *shared) task.run(scratch);
      });
    };
  }

 private:
  InstructionSet instructions_;
  ThreadPool pool_;
  Queue queue_;  // last, so that its jobs end before the pool does
};

}  // namespace
}  // namespace ninfer::cpu

std::unique_ptr<ninfer::Device> ninfer::open_cpu_device(const NinferDeviceOptions& options) {
  return std::make_unique<cpu::CpuDevice>(options);
}
