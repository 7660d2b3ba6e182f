// Waiting that is quick when the answer is near and free when it is not.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace ninfer::cpu {

using Clock = std::chrono::steady_clock;

// Long enough to bridge two ops, short enough to give a shared core to the thread that is being waited for.
constexpr std::chrono::microseconds kSpinTime{50};

inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

class Gate {
 public:
  // `ready` reads sequentially consistent atomics, and whoever makes it true calls wake() afterwards.
  template <class Condition>
  void wait(Condition ready) {
    const auto deadline = Clock::now() + kSpinTime;
    while (Clock::now() < deadline) {
      if (ready()) return;
      relax();
    }
    std::unique_lock lock(mutex_);
    sleepers_++;
    changed_.wait(lock, ready);
    sleepers_--;
  }

  void wake() {
    if (sleepers_ == 0) return;
    std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace ninfer::cpu
