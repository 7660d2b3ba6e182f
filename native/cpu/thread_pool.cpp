#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>

namespace ninfer::cpu {

ThreadPool::ThreadPool(int threads, std::span<const int32_t> core_of_cpu)
    : threads_(threads), core_of_cpu_(core_of_cpu.begin(), core_of_cpu.end()), worker_on_core_(threads) {
  const auto work = [this] {
    while (!stopping_) {
      take_items();
      started_.wait([this] { return unclaimed_ > 0 || stopping_; });
    }
  };
  try {
    for (int i = 1; i < threads; i++) workers_.emplace_back(work);
    for (int core = 1; core < threads && !core_of_cpu_.empty(); core++) pin(core - 1, core);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_.wake();
  for (std::thread& worker : workers_) worker.join();
}

// A worker that cannot be pinned works where it is.
void ThreadPool::pin(int worker, int core) {
  std::vector<cpu_set_t> cpus(core_of_cpu_.size() / CPU_SETSIZE + 1);
  const size_t bytes = cpus.size() * sizeof(cpu_set_t);
  for (size_t cpu = 0; cpu < core_of_cpu_.size(); cpu++) {
    if (core_of_cpu_[cpu] == core) CPU_SET_S(cpu, bytes, cpus.data());
  }
  pthread_setaffinity_np(workers_[worker].native_handle(), bytes, cpus.data());
  worker_on_core_[core] = worker;
}

// Nothing advances without the caller, so it is not pinned: the kernel may move it away from another program. The
// worker whose core it lands on takes the one that it left.
void ThreadPool::vacate_callers_core() {
  const size_t cpu = sched_getcpu();
  const int core = cpu < core_of_cpu_.size() ? core_of_cpu_[cpu] : -1;
  if (core < 0 || core >= threads_ || core == callers_core_) return;
  pin(worker_on_core_[core], callers_core_);
  callers_core_ = core;
}

void ThreadPool::run(int count, const std::function<void(int)>& body) {
  if (count == 1) return body(0);
  if (!core_of_cpu_.empty()) vacate_callers_core();
  body_ = &body;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  started_.wake();
  take_items();
  finished_.wait([this] { return unfinished_ == 0; });
}

// Long runs first, which stream well and seldom touch the counters, then ever shorter ones to end together.
void ThreadPool::take_items() {
  for (int left = unclaimed_; left > 0; left = unclaimed_) {
    const int taken = std::max(1, left / (4 * threads_));
    if (!unclaimed_.compare_exchange_weak(left, left - taken)) continue;
    for (int i = 0; i < taken; i++) (*body_)(count_ - left + i);
    if ((unfinished_ -= taken) == 0) finished_.wake();
  }
}

}  // namespace ninfer::cpu
