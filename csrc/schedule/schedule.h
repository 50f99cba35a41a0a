// Which node gets which block from whom, at which step. Pure, and computed on demand.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace rdmap2p {

enum class Algorithm : uint8_t { kAuto, kBinomial, kChain, kTree, kSequential };

/// One block arriving at one rank.
struct Receipt {
  uint64_t step;
  uint32_t sender;
  uint64_t block;
};

/// A multicast of `blocks` blocks from rank 0 to ranks 1 to `size` - 1. In a step a rank sends at
/// most one block, which it already holds, and receives at most one.
class Schedule {
 public:
  /// `algorithm` is not kAuto and `size` is at least 1, else std::invalid_argument.
  Schedule(Algorithm algorithm, uint32_t size, uint64_t blocks);

  uint64_t steps() const;

  /// The ranks from which `rank` receives anything: one, or O(log size) for kBinomial.
  std::vector<uint32_t> senders(uint32_t rank) const;

  /// The first block that `rank` receives from `sender` at `step` or later. Walking a whole
  /// transfer this way costs O(log size) a block.
  std::optional<Receipt> next(uint32_t rank, uint32_t sender, uint64_t step) const;

 private:
  Algorithm algorithm_;
  uint32_t size_;
  uint64_t blocks_;
};

}  // namespace rdmap2p
