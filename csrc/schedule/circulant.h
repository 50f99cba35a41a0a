// The round-optimal broadcast on a circulant graph (J. L. Träff, arXiv 2407.18004), which is the
// binomial pipeline for a group of any size.
//
// Time runs in phases of q = ceil(log2 size) rounds. In round k of every phase, rank r receives
// from r - skip(k), modulo the size. The root sends q new blocks in a phase. Each other rank gets
// one of them, its base block, in that phase and the other q - 1 in the next.
#pragma once

#include <array>
#include <cstdint>

namespace rdmap2p {

class Circulant {
 public:
  static constexpr int kMaxRounds = 32;

  /// For each round, a block counted from the first of the current phase: the base block is in
  /// [0, q), and those of the phase before are in [-q, 0).
  using Row = std::array<int, kMaxRounds>;

  /// `size` is at least 1.
  explicit Circulant(uint32_t size);

  /// q, the rounds in a phase.
  int rounds() const { return rounds_; }

  uint32_t sender(uint32_t rank, int round) const;

  /// What `rank`, which is not the root, receives in every phase. O(log size).
  Row row(uint32_t rank) const;

 private:
  class Search;

  int base_block(uint32_t rank) const;

  int rounds_ = 0;
  /// The size halved again and again, rounding up: skips_[0] is 1 and skips_[q] is the size.
  std::array<int64_t, kMaxRounds + 2> skips_{};
};

}  // namespace rdmap2p
