// The receiving end: tells the peer where each block goes, and opens that memory just long enough.

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "memory/crc32c.h"
#include "memory/cuda.h"
#include "transport/verbs/driver.h"
#include "transport/verbs/registry.h"
#include "transport/verbs/verbs.h"

namespace rdmap2p::verbs {
namespace {

constexpr uint32_t kWindowBytes = 32U << 20;

/// A want, from the engine's call until its event.
struct Wanted {
  Want want;
  std::shared_ptr<Region> region;
  uint64_t offset = 0;
  Placement placement;
  uint32_t granted = 0;  ///< Bytes that the peer has targets for; 0 while the want is held back.
  uint32_t landed = 0;
  std::deque<uint32_t> chunks;  ///< Granted, and not yet landed.
  Arrival arrival;
  bool checked = false;  ///< All of it has landed, is visible, and has its checksum.
  bool done = false;     ///< The peer has said so.
  std::optional<Refusal> refusal;

  bool staged() const { return placement.path == Path::kStaged; }
  /// Host memory and files are checksummed while their bytes are in cache; GPU memory on the GPU.
  bool summed_in_ring() const { return staged() && !region->has_gpu_memory(); }
};

class VerbsInlet final : public Inlet, private Role {
 public:
  VerbsInlet(std::unique_ptr<Channel> channel, Fd socket)
      : driver_(std::move(channel), std::move(socket)) {}
  ~VerbsInlet() override { driver_.join(); }

  void start(LinkEvents& events, LinkId id) override { driver_.start(*this, events, id); }
  void shutdown() override { driver_.stop("the link was shut down"); }

  uint32_t window(uint32_t block_size) const override {
    return std::clamp(kWindowBytes / std::max(block_size, 1U), 2U, 16U);
  }

  void want(const Want& want, std::shared_ptr<Region> region, uint64_t offset) override {
    driver_.post([this, want, region = std::move(region), offset] {
      Wanted& wanted = wants_[want.slot];
      wanted.want = want;
      wanted.region = region;
      wanted.offset = offset;
      unplaced_.push_back(want.slot);
    });
  }

  void cancel(uint16_t slot) override {
    driver_.post([this, slot] {
      const auto found = wants_.find(slot);
      if (found == wants_.end() || found->second.refusal) return;
      if (found->second.granted > 0) return channel().queue({RecordType::kCancel, 0, slot});
      for (auto* queue : {&unplaced_, &ungranted_}) {
        queue->erase(std::remove(queue->begin(), queue->end(), slot), queue->end());
      }
      found->second.refusal = Refusal::kCancelled;
      finished_.push_back(slot);
    });
  }

 private:
  Channel& channel() { return driver_.channel(); }
  bool waiting() const override { return !wants_.empty(); }

  void abandon() override {
    pairs_ = {};
    wants_.clear();
  }

  // One event at a time: the wants that it prompts arrive before the next one decides whether the
  // region is still in use.
  bool advance() override {
    for (; !unplaced_.empty(); unplaced_.pop_front()) place(wants_.at(unplaced_.front()));
    while (!ungranted_.empty() && grant(wants_.at(ungranted_.front()))) ungranted_.pop_front();
    channel().flush();
    while (!unchecked_.empty()) driver_.on_region(unchecked_.front(), [&] { check_landed(); });
    if (finished_.empty()) return false;
    const uint16_t slot = finished_.front();
    finished_.pop_front();
    const Arrival arrival = wants_.at(slot).arrival;
    const std::optional<Refusal> refusal = wants_.at(slot).refusal;
    wants_.erase(slot);
    update_access();
    if (refusal) {
      driver_.events().on_refused(driver_.id(), slot, *refusal);
    } else {
      driver_.events().on_block(driver_.id(), arrival);
    }
    return true;
  }

  void place(Wanted& wanted) {
    driver_.on_region(wanted.want.slot, [&] {
      wanted.region->require_writable();
      wanted.placement = Registry::of(channel().rail(), *wanted.region)
                             ->place(wanted.offset, wanted.want.length, Keys::kRemote);
    });
    wanted.arrival.slot = wanted.want.slot;
    wanted.arrival.path = wanted.placement.path;
    ungranted_.push_back(wanted.want.slot);
  }

  /// True once the whole block has targets. A want is announced only with its first target, and
  /// only the newest can lack some, so whichever block the peer picks can finish.
  bool grant(Wanted& wanted) {
    if (!wanted.staged()) {
      update_access();
      for (const Extent& extent : wanted.placement.extents) {
        add_target(wanted, wanted.placement.domain->id(), extent);
      }
    }
    Chunks& staging = channel().staging();
    while (wanted.granted < wanted.want.length && staging.available()) {
      wanted.chunks.push_back(staging.take());
      const uint32_t length = std::min(staging.chunk_size(), wanted.want.length - wanted.granted);
      add_target(wanted, kLinkDomain, staging.buffer().remote(wanted.chunks.back(), length));
    }
    return wanted.granted == wanted.want.length;
  }

  void add_target(Wanted& wanted, uint64_t domain, const Extent& extent) {
    const Want& want = wanted.want;
    if (wanted.granted == 0) {
      const uint8_t flags = flag_if(want.verify, kFlagVerify) | flag_if(want.recheck, kFlagRecheck);
      channel().queue({RecordType::kWant, flags, want.slot, want.length, want.epoch, 0, want.key,
                       want.offset, want.step});
    }
    wanted.granted += extent.length;
    const bool notify = wanted.staged() || wanted.granted == want.length;
    channel().queue({RecordType::kTarget, flag_if(notify, kFlagNotify), want.slot, extent.length,
                     extent.key, 0, domain, extent.address});
  }

  /// The link's own domain, or that of a region with a block wanted; else null.
  std::shared_ptr<Domain> live_domain(uint64_t id) {
    if (id == kLinkDomain) return channel().domain();
    for (const auto& [slot, wanted] : wants_) {
      if (wanted.placement.domain && wanted.placement.domain->id() == id) {
        return wanted.placement.domain;
      }
    }
    return nullptr;
  }

  void update_access() {
    for (const auto& pair : pairs_) {
      if (pair) pair->allow_writes(live_domain(pair->domain().id()) != nullptr);
    }
  }

  void connect_pair(const Record& record) {
    std::shared_ptr<Domain> domain = live_domain(record.key);
    if (record.slot >= kMaxPairs || !domain) {
      throw VerbsError("the peer asked to reach memory that no transfer is filling");
    }
    auto& pair = pairs_[record.slot];
    pair.reset();
    pair = channel().make_data_pair(std::move(domain));
    for (uint32_t n = 0; n < channel().data_depth(); ++n) pair->receive(record.slot, std::nullopt);
    channel().connect_data_pair(*pair, record);
    pair->allow_writes(true);
    channel().queue(
        {RecordType::kConnected, 0, record.slot, 0, pair->address().number, pair->address().psn});
  }

  Wanted& announced(uint32_t slot) {
    const auto found = slot < kMaxSlots ? wants_.find(static_cast<uint16_t>(slot)) : wants_.end();
    if (found == wants_.end() || found->second.granted == 0 || found->second.refusal) {
      throw VerbsError("the peer answered a want that it was not sent");
    }
    return found->second;
  }

  void on_record(const Record& record) override {
    if (record.type == RecordType::kConnect) return connect_pair(record);
    Wanted& wanted = announced(record.slot);
    if (wanted.done) throw VerbsError("the peer answered a want twice");
    if (record.type == RecordType::kRefuse && wanted.landed == 0) {
      wanted.refusal = record.has(kFlagUnavailable) ? Refusal::kUnavailable : Refusal::kCancelled;
      for (const uint32_t chunk : wanted.chunks) channel().staging().give_back(chunk);
      if (wanted.granted < wanted.want.length) ungranted_.pop_front();
      finished_.push_back(record.slot);
    } else if (record.type == RecordType::kDone && wanted.granted == wanted.want.length) {
      wanted.done = true;
      wanted.arrival.sent_checksum = record.word;
      wanted.arrival.backlog = record.has(kFlagBacklog);
      if (wanted.checked) finished_.push_back(record.slot);
    } else {
      throw VerbsError("the peer sent a message out of turn");
    }
  }

  // Queue pairs are not ordered against each other, so kDone may come before or after this.
  void on_data(uint16_t index, const ibv::Wc& completion) override {
    Wanted& wanted = announced(ntohl(completion.imm_data));
    if (completion.opcode != ibv::kWcReceiveWithImmediate || wanted.landed == wanted.granted) {
      throw VerbsError("the peer wrote more than it was asked for");
    }
    pairs_[index]->receive(index, std::nullopt);
    if (wanted.staged()) {
      driver_.on_region(wanted.want.slot, [&] { unstage(wanted); });
    } else {
      wanted.landed = wanted.want.length;
    }
    if (wanted.landed == wanted.want.length) unchecked_.push_back(wanted.want.slot);
  }

  void unstage(Wanted& wanted) {
    Chunks& staging = channel().staging();
    StagingRing& ring = staging.buffer().ring();
    const uint32_t chunk = wanted.chunks.front();
    const uint32_t length = std::min(staging.chunk_size(), wanted.want.length - wanted.landed);
    if (wanted.want.verify && wanted.summed_in_ring()) {
      wanted.arrival.checksum = crc32c(ring.data(chunk), length, wanted.arrival.checksum);
    }
    ring.start_write(chunk, *wanted.region, wanted.offset + wanted.landed, length);
    ring.wait(chunk);
    wanted.chunks.pop_front();
    staging.give_back(chunk);
    wanted.landed += length;
  }

  /// Takes the landed blocks of one region together, for one flush and one launch on a GPU.
  void check_landed() {
    const std::shared_ptr<Region> region = wants_.at(unchecked_.front()).region;
    std::set<int> gpus;
    std::vector<Arrival*> to_sum;
    std::vector<Range> ranges;
    while (!unchecked_.empty() && wants_.at(unchecked_.front()).region == region) {
      Wanted& wanted = wants_.at(unchecked_.front());
      unchecked_.pop_front();
      gpus.insert(wanted.placement.gpus.begin(), wanted.placement.gpus.end());
      if (wanted.want.verify && !wanted.summed_in_ring()) {
        to_sum.push_back(&wanted.arrival);
        ranges.push_back({wanted.offset, wanted.want.length});
      }
      wanted.checked = true;
      if (wanted.done) finished_.push_back(wanted.want.slot);
    }
    for (const int gpu : gpus) cuda::flush_rdma_writes(gpu);
    const std::vector<uint32_t> sums = region->checksums(ranges);
    for (size_t n = 0; n < sums.size(); ++n) to_sum[n]->checksum = sums[n];
  }

  Driver driver_;
  std::map<uint16_t, Wanted> wants_;
  // The stages that a want waits in, by slot.
  std::deque<uint16_t> unplaced_;
  std::deque<uint16_t> ungranted_;
  std::deque<uint16_t> unchecked_;
  std::deque<uint16_t> finished_;
  std::array<std::unique_ptr<QueuePair>, kMaxPairs> pairs_;
};

}  // namespace

std::shared_ptr<Inlet> make_inlet(std::unique_ptr<Channel> channel, Fd socket) {
  return std::make_shared<VerbsInlet>(std::move(channel), std::move(socket));
}

}  // namespace rdmap2p::verbs
