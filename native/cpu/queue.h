// The CPU's counterpart of a CUDA stream: jobs run in order, on a thread of their own.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <thread>

#include "gate.h"

namespace ninfer::cpu {

class Queue {
 public:
  Queue();
  // Finishes the jobs first.
  ~Queue();

  // Returns the job's ticket.
  int64_t push(std::function<void()> job);
  bool idle() const { return finished_ == pushed_; }
  void wait(int64_t ticket);
  void drain() { wait(pushed_); }
  // Throws what the first failed job threw.
  void check();

 private:
  void serve();

  std::mutex mutex_;  // guards the next two
  std::deque<std::function<void()>> jobs_;
  std::exception_ptr failure_;
  std::atomic<int64_t> pushed_ = 0, finished_ = 0;
  Gate arrival_, progress_;
  std::thread thread_;
};

}  // namespace ninfer::cpu
