#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>

namespace ninfer::cpu {

void bind_thread(std::thread& thread, std::span<const uint8_t> cpus) {
  std::vector<cpu_set_t> set(cpus.size() / CPU_SETSIZE + 1);
  const size_t bytes = set.size() * sizeof(cpu_set_t);
  for (size_t cpu = 0; cpu < cpus.size(); cpu++) {
    if (cpus[cpu]) CPU_SET_S(cpu, bytes, set.data());
  }
  pthread_setaffinity_np(thread.native_handle(), bytes, set.data());
}

ThreadPool::ThreadPool(int threads, std::span<const int32_t> core_of_cpu, Clock::duration spin_time)
    : threads_(threads),
      spin_time_(spin_time),
      core_of_cpu_(core_of_cpu.begin(), core_of_cpu.end()),
      worker_on_core_(threads) {
  const auto work = [this] {
    while (!stopping_) {
      const unsigned rousings = rousings_;
      take_items();
      started_.wait([&] { return unclaimed_ > 0 || rousings_ != rousings || stopping_; }, spin_time_);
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

void ThreadPool::rouse() {
  rousings_++;
  started_.wake();
}

void ThreadPool::pin(int worker, int core) {
  std::vector<uint8_t> cpus(core_of_cpu_.size());
  std::ranges::transform(core_of_cpu_, cpus.begin(), [&](int other) { return other == core; });
  bind_thread(workers_[worker], cpus);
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
  finished_.wait([this] { return unfinished_ == 0; }, spin_time_);
}

// Long runs first, which stream well and seldom touch the counters, then ever shorter ones to end together. A claim is
// a subtraction, which may go below zero, because a compare-and-swap would fail for all but one of the threads that
// start together. Until a thread reports its items, the loop that they belong to cannot end.
void ThreadPool::take_items() {
  int done = 0;
  for (int left = unclaimed_; left > 0;) {
    const int wanted = std::max(1, left / (4 * threads_));
    left = unclaimed_.fetch_sub(wanted);
    for (int i = 0; i < wanted && left > 0; i++, left--, done++) (*body_)(count_ - left);
  }
  if (done > 0 && (unfinished_ -= done) == 0) finished_.wake();
}

}  // namespace ninfer::cpu
