// The threads that share an op's work.
#pragma once

#include <atomic>
#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "gate.h"

namespace ninfer::cpu {

// Keeps a thread on the CPUs that are flagged. A thread that cannot be bound works where it is.
void bind_thread(std::thread& thread, std::span<const uint8_t> cpus);

// A loop ends when its items are done, not when every thread has shown up, so a thread that finds no core to run on
// holds nobody back.
class ThreadPool {
 public:
  // The caller of for_each is one of the threads. `core_of_cpu` is as in NinferDeviceOptions. A thread that
  // has nothing to do sleeps after `spin_time`.
  ThreadPool(int threads, std::span<const int32_t> core_of_cpu, Clock::duration spin_time = kSpinTime);
  ~ThreadPool();

  int threads() const { return threads_; }

  // All threads but the caller.
  std::span<std::thread> workers() { return workers_; }

  // Starts the workers' spin time anew, since a loop is about to come.
  void rouse();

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
  const Clock::duration spin_time_;
  // A thread reads these two only while it holds an item, which is what keeps them valid.
  const std::function<void(int)>* body_ = nullptr;
  int count_ = 0;
  alignas(64) std::atomic<int> unclaimed_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
  alignas(64) std::atomic<bool> stopping_ = false;
  std::atomic<unsigned> rousings_ = 0;
  Gate started_, finished_;
  std::vector<std::thread> workers_;
  const std::vector<int32_t> core_of_cpu_;
  std::vector<int> worker_on_core_;  // means nothing for the next
  int callers_core_ = 0;
};

}  // namespace ninfer::cpu
