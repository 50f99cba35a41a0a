// What the two ends of a link say to each other, in verbs messages.
//
//   inlet                                outlet
//   kWant, kTarget...            ->
//                                <-      kConnect, the first time for a pair of domains
//   kConnected                   ->
//                                <-      RDMA writes; the immediate is the slot
//   kTarget, as staging frees    ->
//                                <-      kDone, once the writes have completed; or only kRefuse
#pragma once

#include <cstdint>

namespace rdmap2p::verbs {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "records are little-endian");

enum class RecordType : uint8_t {
  kProbe,      ///< Only at set-up; means nothing.
  kWant,       ///< slot, length, key, offset, step; word is the epoch.
  kTarget,     ///< The slot's next `length` bytes go to address `offset` in domain `key`, with
               ///< the remote key `word`.
  kCancel,     ///< slot.
  kRefuse,     ///< slot.
  kDone,       ///< slot; word is the checksum.
  kConnect,    ///< Put a queue pair into domain `key` at index `slot`; word and psn are mine.
  kConnected,  ///< slot; word and psn are mine.
};

constexpr uint8_t kFlagVerify = 1;       // kWant
constexpr uint8_t kFlagRecheck = 2;      // kWant
constexpr uint8_t kFlagNotify = 1;       // kTarget: its last write carries the immediate
constexpr uint8_t kFlagUnavailable = 1;  // kRefuse
constexpr uint8_t kFlagBacklog = 1;      // kDone

struct Record {
  RecordType type = RecordType::kProbe;
  uint8_t flags = 0;
  uint16_t slot = 0;
  uint32_t length = 0;
  uint32_t word = 0;
  uint32_t psn = 0;
  uint64_t key = 0;
  uint64_t offset = 0;
  uint64_t step = 0;

  bool has(uint8_t flag) const { return (flags & flag) != 0; }
};
static_assert(sizeof(Record) == 40);

constexpr uint8_t flag_if(bool condition, uint8_t flag) { return condition ? flag : 0; }

/// The most targets that a block is split into.
constexpr uint32_t kMaxTargets = 1U << 16;

/// How many data queue pairs a link keeps.
constexpr uint16_t kMaxPairs = 8;

}  // namespace rdmap2p::verbs
