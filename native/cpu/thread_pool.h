// The threads that share an op's work.
#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "gate.h"

namespace ninfer::cpu {

// A loop ends when its items are done, not when every thread has shown up, so a thread that finds no core to run on
// holds nobody back.
class ThreadPool {
 public:
  // The caller of for_each is one of the threads. `core_of_cpu` is as in NinferDeviceOptions.
  ThreadPool(int threads, std::span<const int32_t> core_of_cpu);
  ~ThreadPool();

  int threads() const { return threads_; }

  // Calls body(0) to body(count - 1), in any order and on any thread. The body must not throw.
  template <class Body>
  void for_each(int count, const Body& body) {
    run(count, std::cref(body));
  }

 private:
  void run(int count, const std::function<void(int)>& body);
  void take_items();
  void stop();
  void pin(int worker, int core);
  void vacate_callers_core();

  const int threads_;
  // A thread reads these two only while it holds an item, which is what keeps them valid.
  const std::function<void(int)>* body_ = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  Gate started_, finished_;
  std::vector<std::thread> workers_;
  const std::vector<int32_t> core_of_cpu_;
  std::vector<int> worker_on_core_;  // means nothing for the next
  int callers_core_ = 0;
};

}  // namespace ninfer::cpu
