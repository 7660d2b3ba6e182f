#include "queue.h"

namespace ninfer::cpu {

Queue::Queue() : thread_([this] { serve(); }) {}

Queue::~Queue() {
  push(nullptr);
  thread_.join();
}

int64_t Queue::push(std::function<void()> job) {
  std::unique_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  const int64_t ticket = ++pushed_;
  lock.unlock();
  arrival_.wake();
  return ticket;
}

void Queue::wait(int64_t ticket) {
  progress_.wait([&] { return finished_ >= ticket; });
}

void Queue::check() {
  std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void Queue::serve() {
  while (true) {
    arrival_.wait([this] { return !idle(); });
    std::unique_lock lock(mutex_);
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    if (!job) return;
    try {
      job();
    } catch (...) {
      std::lock_guard relock(mutex_);
      if (!failure_) failure_ = std::current_exception();
    }
    finished_++;
    progress_.wake();
  }
}

}  // namespace ninfer::cpu
