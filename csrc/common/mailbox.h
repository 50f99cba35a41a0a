#pragma once

#include <condition_variable>
#include <mutex>
#include <utility>
#include <vector>

#include "common/system.h"

namespace rdmap2p {

/// How native threads tell Python things without calling it: they post, and Python collects.
template <typename Letter>
class Mailbox {
 public:
  void post(Letter letter) {
    const std::lock_guard lock(mutex_);
    letters_.push_back(std::move(letter));
    arrived_.notify_one();
  }

  /// Everything posted so far; empty if the time ran out or the mailbox is closed.
  std::vector<Letter> collect(double seconds) {
    std::unique_lock lock(mutex_);
    arrived_.wait_until(lock, after(seconds), [&] { return closed_ || !letters_.empty(); });
    return std::exchange(letters_, {});
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    arrived_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Letter> letters_;
  bool closed_ = false;
};

}  // namespace rdmap2p
