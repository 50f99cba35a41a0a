#include "transport/verbs/channel.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "transport/verbs/memlock.h"

namespace rdmap2p::verbs {
namespace {

constexpr uint32_t kMessageSize = 256;
constexpr size_t kRecordsPerMessage = kMessageSize / sizeof(Record);

// Request ids: below kMaxPairs a data pair's index, then these.
constexpr uint64_t kSendId = kMaxPairs;
constexpr uint64_t kFirstReceiveId = kSendId + 1;

// Counted in waits, not by the clock, so that a pause of this process does not fail the probe.
constexpr int kProbeWaits = 20;
constexpr int kProbeWaitMilliseconds = 50;

struct WireAddress {
  ibv::Gid gid;
  uint32_t number;
  uint32_t psn;
  uint16_t lid;
  uint8_t mtu;
  uint8_t ethernet;
  uint32_t needs_grh;
};
static_assert(sizeof(WireAddress) == 32);

// Until the link has started, the peer sends nothing but its probe.
class ProbeEvents final : public ChannelEvents {
  void on_record(const Record& /*record*/) override {
    throw VerbsError("the peer spoke too early");
  }
  void on_data(uint16_t /*index*/, const ibv::Wc& /*completion*/) override {}
};

}  // namespace

// Queues and messages count against memlock, so under a low limit they shrink to a page or two.
Channel::Sizes Channel::choose_sizes() {
  const auto lock = memlock();
  return lock && lock->free < (2U << 20) ? Sizes{4, 12, 4} : Sizes{32, 64, 64};
}

Channel::Channel(const std::shared_ptr<Rail>& rail, Direction direction, double timeout)
    : rail_(rail),
      direction_(direction),
      timeout_(timeout),
      sizes_(choose_sizes()),
      domain_(std::make_shared<Domain>(rail, kLinkDomain)),
      messages_(domain_, sizes_.sends + sizes_.receives, kMessageSize, Access::kLocalWrite),
      staging_(domain_, direction == Direction::kIn ? Access::kRemoteWrite : Access::kRead),
      // Room for every request of every pair, and for the flushes of those that were replaced.
      cq_(rail, sizes_.sends + sizes_.receives + 2 * kMaxPairs * sizes_.data),
      control_(domain_, cq_, sizes_.sends, sizes_.receives) {
  for (uint32_t index = 0; index < sizes_.receives; ++index) post_receive(index);
}

std::string Channel::address() const {
  const PortAddress& port = rail_->address();
  const QueueAddress queue = control_.address();
  const WireAddress wire{port.gid,
                         queue.number,
                         queue.psn,
                         port.lid,
                         port.mtu,
                         flag_if(port.ethernet, 1),
                         flag_if(port.needs_grh, 1)};
  return {reinterpret_cast<const char*>(&wire), sizeof wire};
}

void Channel::connect(const std::string& peer) {
  WireAddress wire{};
  if (peer.size() != sizeof wire) throw VerbsError("the peer's RDMA address is malformed");
  std::memcpy(&wire, peer.data(), sizeof wire);
  peer_ = {wire.gid, wire.lid, wire.mtu, wire.ethernet != 0, wire.needs_grh != 0};
  if (peer_.ethernet != rail_->address().ethernet) {
    throw VerbsError("InfiniBand cannot be paired with Ethernet");
  }
  control_.connect(peer_, {wire.number, wire.psn}, timeout_);
}

void Channel::probe() {
  queue(Record{});
  flush();
  ProbeEvents events;
  for (int waits = 0; sent_ == 0; ++waits) {
    if (waits == kProbeWaits) {
      throw VerbsError("a test message was not acknowledged (are the two rails connected?)");
    }
    if (cq_.wait(completions_, -1, kProbeWaitMilliseconds)) dispatch(events);
  }
}

std::unique_ptr<QueuePair> Channel::make_data_pair(std::shared_ptr<Domain> domain) {
  const bool in = direction_ == Direction::kIn;
  return std::make_unique<QueuePair>(std::move(domain), cq_, in ? 1 : sizes_.data,
                                     in ? sizes_.data : 1);
}

void Channel::connect_data_pair(QueuePair& pair, const Record& peer) const {
  pair.connect(peer_, {peer.word, peer.psn}, timeout_);
}

void Channel::post_receive(uint32_t index) {
  control_.receive(kFirstReceiveId + index, messages_.local(index, kMessageSize));
}

void Channel::flush() {
  while (!outgoing_.empty() && posted_ - sent_ < sizes_.sends) {
    const auto index = static_cast<uint32_t>(sizes_.receives + posted_ % sizes_.sends);
    uint32_t length = 0;
    for (size_t n = std::min(outgoing_.size(), kRecordsPerMessage); n > 0; --n) {
      std::memcpy(messages_.ring().data(index) + length, &outgoing_.front(), sizeof(Record));
      outgoing_.pop_front();
      length += sizeof(Record);
    }
    control_.send(kSendId, messages_.local(index, length));
    ++posted_;
  }
}

bool Channel::poll(ChannelEvents& events) {
  if (!cq_.poll(completions_)) return false;
  dispatch(events);
  return true;
}

void Channel::wait(ChannelEvents& events, int wake) {
  if (cq_.wait(completions_, wake, -1)) dispatch(events);
}

void Channel::dispatch(ChannelEvents& events) {
  for (const ibv::Wc& completion : completions_) {
    // Replacing a data pair flushes its receives. Had it failed, the writer would be told.
    if (direction_ == Direction::kIn && completion.wr_id < kMaxPairs &&
        completion.status == ibv::kWcFlushed) {
      continue;
    }
    if (completion.status != ibv::kWcSuccess) {
      throw VerbsError(std::string("an RDMA request failed: ") +
                       library().wc_status_str(completion.status) + " (vendor error " +
                       std::to_string(completion.vendor_err) + ")");
    }
    if (completion.wr_id < kMaxPairs) {
      events.on_data(static_cast<uint16_t>(completion.wr_id), completion);
    } else if (completion.wr_id == kSendId) {
      ++sent_;
    } else {
      const auto index = static_cast<uint32_t>(completion.wr_id - kFirstReceiveId);
      const size_t length = std::min(completion.byte_len, kMessageSize);
      for (size_t at = 0; at + sizeof(Record) <= length; at += sizeof(Record)) {
        Record record;
        std::memcpy(&record, messages_.ring().data(index) + at, sizeof record);
        if (record.type != RecordType::kProbe) events.on_record(record);
      }
      post_receive(index);
    }
  }
}

}  // namespace rdmap2p::verbs
