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

// Returns whether `ready` came true in time.
template <class Condition>
bool spin_until(Condition ready, Clock::duration patience) {
  constexpr int kPollsPerClockRead = 16;
  if (ready()) return true;
  for (const auto deadline = Clock::now() + patience; Clock::now() < deadline;) {
    for (int i = 0; i < kPollsPerClockRead; i++) {
      if (ready()) return true;
      relax();
    }
  }
  return false;
}

// A condition reads sequentially consistent atomics, and whoever makes it true calls wake() afterwards.
class Gate {
 public:
  template <class Condition>
  void wait(Condition ready, Clock::duration spin_time = kSpinTime) {
    if (spin_until(ready, spin_time)) return;
    std::unique_lock lock(mutex_);
    sleepers_++;
    changed_.wait(lock, ready);
    sleepers_--;
  }

  // For a condition that can also come true without a wake().
  template <class Condition>
  void sleep(Condition ready, Clock::duration longest) {
    std::unique_lock lock(mutex_);
    sleepers_++;
    changed_.wait_for(lock, longest, ready);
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
