#include "transport/verbs/chunks.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "transport/verbs/memlock.h"

namespace rdmap2p::verbs {
namespace {

constexpr uint32_t kChunks = 4;
constexpr uint32_t kChunkSize = 1U << 20;
// Each end takes this share of what is left, so that later links find room too.
constexpr uint64_t kShareOfMemlock = 16;

}  // namespace

Chunks::Chunks(std::shared_ptr<Domain> domain, Access access)
    : domain_(std::move(domain)), access_(access), count_(kChunks), chunk_size_(kChunkSize) {
  if (const auto lock = memlock()) {
    const uint64_t pages = lock->free / kShareOfMemlock / page_size();
    count_ = static_cast<uint32_t>(std::clamp<uint64_t>(pages, 1, kChunks));
    chunk_size_ = static_cast<uint32_t>(
        std::clamp<uint64_t>(pages / count_ * page_size(), page_size(), kChunkSize));
    buffer();
  }
  free_.resize(count_);
  std::iota(free_.begin(), free_.end(), 0);
}

uint32_t Chunks::take() {
  const uint32_t chunk = free_.back();
  free_.pop_back();
  return chunk;
}

Buffer& Chunks::buffer() {
  if (!buffer_) buffer_.emplace(domain_, count_, chunk_size_, access_);
  return *buffer_;
}

}  // namespace rdmap2p::verbs
