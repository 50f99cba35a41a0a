// Payload that a socket cannot reach where it lies: GPU memory and files. A GPU's copies run
// while the socket is busy with the chunk before or after. For the link's thread only.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "memory/staging.h"
#include "transport/link.h"

namespace rdmap2p::tcp {

// Only the pages that are used take memory.
constexpr uint32_t kStagingSlots = 4;
constexpr uint32_t kStagingChunk = 512 << 10;

/// Fills or empties a chunk of host memory through the socket.
using Wire = std::function<void(uint8_t* data, size_t length)>;

class StagedSender {
 public:
  /// No copy is running once it has returned or thrown.
  void send(const Region& region, uint64_t offset, uint32_t length, const Wire& wire);

 private:
  StagingRing ring_{kStagingSlots, kStagingChunk};
};

class StagedReceiver {
 public:
  /// `landed` runs, from inside the methods below, for each block that is now in its region.
  explicit StagedReceiver(std::function<void(const Arrival&)> landed)
      : landed_(std::move(landed)) {}

  /// Takes a block's payload off the wire. Its last copies may still be running afterwards.
  void receive(const std::shared_ptr<Region>& region, uint64_t offset, uint32_t length,
               const Wire& wire);
  /// Reports the block just received, once those copies are done.
  void report(const Arrival& arrival);

  /// Waits until no block is left to report. Call it before sleeping.
  void settle();
  /// Lets go of everything, and reports nothing more.
  void abandon() noexcept;

 private:
  struct Copy {
    uint32_t slot;
    std::shared_ptr<Region> region;
    std::optional<Arrival> completes;
  };

  void finish_oldest();
  void finish_ready();

  std::function<void(const Arrival&)> landed_;
  std::deque<Copy> copies_;
  StagingRing ring_{kStagingSlots, kStagingChunk};
  uint32_t next_slot_ = 0;
};

}  // namespace rdmap2p::tcp
