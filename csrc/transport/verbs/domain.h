// Protection domains and the memory registered in them.
#pragma once

#include <cstdint>
#include <memory>

#include "memory/staging.h"
#include "transport/verbs/rail.h"

namespace rdmap2p::verbs {

/// Stands on the wire for a link's own domain, which holds its messages and staging.
constexpr uint64_t kLinkDomain = 0;

/// A protection domain. A peer reaches its memory only through a queue pair made in it.
class Domain {
 public:
  Domain(std::shared_ptr<Rail> rail, uint64_t id);

  Rail& rail() const { return *rail_; }
  ibv::Pd* pd() const { return pd_.get(); }
  uint64_t id() const { return id_; }

 private:
  std::shared_ptr<Rail> rail_;
  Handle<ibv::Pd> pd_;
  uint64_t id_;
};

/// Registered bytes, with the local or the remote key as their use needs.
struct Extent {
  uint64_t address = 0;
  uint32_t length = 0;
  uint32_t key = 0;
};

enum class Access : uint8_t { kRead, kLocalWrite, kRemoteWrite };

/// Memory that the NIC knows by its virtual address. Constructors throw VerbsError.
class Registration {
 public:
  /// Host memory, or GPU memory under nvidia-peermem.
  Registration(std::shared_ptr<Domain> domain, uint64_t address, uint64_t length, Access access);
  /// GPU memory, `offset` bytes into a dma-buf. The descriptor may be closed afterwards.
  Registration(std::shared_ptr<Domain> domain, uint64_t address, uint64_t length, Access access,
               int dma_buf, uint64_t offset);

  uint32_t local_key() const { return mr_->lkey; }
  uint32_t remote_key() const { return mr_->rkey; }

 private:
  std::shared_ptr<Domain> domain_;
  Handle<ibv::Mr> mr_;
};

/// Registered slots of the transport's own.
class Buffer {
 public:
  Buffer(std::shared_ptr<Domain> domain, uint32_t slots, uint32_t slot_size, Access access);

  StagingRing& ring() { return ring_; }
  /// The start of a slot, for this NIC or for the peer's.
  Extent local(uint32_t slot, uint32_t length) const;
  Extent remote(uint32_t slot, uint32_t length) const;

 private:
  StagingRing ring_;
  Registration registration_;
};

uint32_t page_size();

}  // namespace rdmap2p::verbs
