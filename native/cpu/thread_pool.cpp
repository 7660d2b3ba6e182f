#include "thread_pool.h"

#include <algorithm>

namespace ninfer::cpu {

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  const auto work = [this] {
    while (!stopping_) {
      take_items();
      started_.wait([this] { return unclaimed_ > 0 || stopping_; });
    }
  };
  try {
    for (int i = 1; i < threads; i++) workers_.emplace_back(work);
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

void ThreadPool::run(int count, const std::function<void(int)>& body) {
  if (count == 1) return body(0);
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
