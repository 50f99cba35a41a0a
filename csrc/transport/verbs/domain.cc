#include "transport/verbs/domain.h"

#include <unistd.h>

#include <utility>

namespace rdmap2p::verbs {
namespace {

// A read-only mapping cannot be registered with write flags.
unsigned access_flags(Access access) {
  if (access == Access::kRead) return 0;
  return ibv::kAccessLocalWrite | (access == Access::kRemoteWrite ? ibv::kAccessRemoteWrite : 0);
}

// Relaxed ordering is safe because nothing polls memory: only completions announce data.
ibv::Mr* register_range(ibv::Pd* pd, uint64_t address, uint64_t length, unsigned flags) {
  void* start = host_pointer(address);
  if (library().reg_mr_iova2 == nullptr) return library().reg_mr(pd, start, length, flags);
  return library().reg_mr_iova2(pd, start, length, address, flags | ibv::kAccessRelaxedOrdering);
}

ibv::Mr* register_dma_buf(ibv::Pd* pd, uint64_t address, uint64_t length, unsigned flags, int fd,
                          uint64_t offset) {
  if (library().reg_dmabuf_mr == nullptr) {
    throw VerbsError("this libibverbs has no ibv_reg_dmabuf_mr (rdma-core 34 added it)");
  }
  return library().reg_dmabuf_mr(pd, offset, length, address, fd,
                                 flags | ibv::kAccessRelaxedOrdering);
}

}  // namespace

uint32_t page_size() { return static_cast<uint32_t>(sysconf(_SC_PAGESIZE)); }

Domain::Domain(std::shared_ptr<Rail> rail, uint64_t id)
    : rail_(std::move(rail)),
      pd_(own("ibv_alloc_pd", library().alloc_pd(rail_->context()), library().dealloc_pd)),
      id_(id) {}

Registration::Registration(std::shared_ptr<Domain> domain, uint64_t address, uint64_t length,
                           Access access)
    : domain_(std::move(domain)),
      mr_(own("ibv_reg_mr", register_range(domain_->pd(), address, length, access_flags(access)),
              library().dereg_mr)) {}

Registration::Registration(std::shared_ptr<Domain> domain, uint64_t address, uint64_t length,
                           Access access, int dma_buf, uint64_t offset)
    : domain_(std::move(domain)),
      mr_(own(
          "ibv_reg_dmabuf_mr",
          register_dma_buf(domain_->pd(), address, length, access_flags(access), dma_buf, offset),
          library().dereg_mr)) {}

Buffer::Buffer(std::shared_ptr<Domain> domain, uint32_t slots, uint32_t slot_size, Access access)
    : ring_(slots, slot_size),
      registration_(std::move(domain), reinterpret_cast<uint64_t>(ring_.data()), ring_.size(),
                    access) {}

Extent Buffer::local(uint32_t slot, uint32_t length) const {
  return {reinterpret_cast<uint64_t>(ring_.data(slot)), length, registration_.local_key()};
}

Extent Buffer::remote(uint32_t slot, uint32_t length) const {
  return {reinterpret_cast<uint64_t>(ring_.data(slot)), length, registration_.remote_key()};
}

}  // namespace rdmap2p::verbs
