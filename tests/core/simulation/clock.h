// Virtual time.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>

namespace rdmap2p::simulation {

using Action = std::function<void()>;

class Clock {
 public:
  double now() const { return now_; }

  /// Actions that are due together run in the order in which they were added.
  void after(double seconds, Action action) { queue_.emplace(now_ + seconds, std::move(action)); }

  /// Runs the next action. False if there is none.
  bool tick() {
    if (queue_.empty()) return false;
    auto next = queue_.extract(queue_.begin());
    now_ = next.key();
    next.mapped()();
    return true;
  }

 private:
  double now_ = 0;
  std::multimap<double, Action> queue_;
};

/// Ends the simulation with a broken promise.
[[noreturn]] inline void violate(uint64_t node, const std::string& what) {
  throw std::logic_error("node " + std::to_string(node) + " " + what);
}

}  // namespace rdmap2p::simulation
