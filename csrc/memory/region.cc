#include "memory/region.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "memory/crc32c.h"
#include "memory/cuda.h"
#include "memory/cuda_checksum.h"
#include "memory/file.h"
#include "memory/staging.h"

namespace rdmap2p {
namespace {

// Small enough to stay in the cache between reading and checksumming.
constexpr uint64_t kReadChunk = 256 << 10;

bool continues(const Segment& first, const Segment& second) {
  return first.kind == second.kind && first.device == second.device && first.file == second.file &&
         first.address + first.length == second.address &&
         (first.kind != MemoryKind::kCuda || cuda::buffer_id(first.device, first.address) ==
                                                 cuda::buffer_id(first.device, second.address));
}

bool any_on_gpu(const std::vector<Piece>& pieces) {
  return std::any_of(pieces.begin(), pieces.end(),
                     [](const Piece& piece) { return piece.kind == MemoryKind::kCuda; });
}

uint32_t checksum_on_cpu(const Region& region, const Piece& piece, uint64_t offset, uint32_t crc) {
  if (piece.kind == MemoryKind::kHost)
    return crc32c(host_pointer(piece.address), piece.length, crc);
  std::vector<uint8_t> chunk(std::min(piece.length, kReadChunk));
  for (uint64_t done = 0; done < piece.length; done += chunk.size()) {
    const uint64_t count = std::min<uint64_t>(chunk.size(), piece.length - done);
    region.read(offset + done, count, chunk.data());
    crc = crc32c(chunk.data(), count, crc);
  }
  return crc;
}

/// The checksums of all pieces that a kernel can reach, computed ahead and taken in order.
class GpuChecksums {
 public:
  GpuChecksums(const Region& region, const std::vector<Range>& ranges) : region_(region) {
    if (!region.has_gpu_memory()) return;
    std::map<int, std::vector<Range>> work;
    std::vector<Piece> pieces;
    for (const Range& range : ranges) {
      region.pieces(range.offset, range.length, pieces);
      for (const Piece& piece : pieces) {
        if (piece.kind != MemoryKind::kCuda) continue;
        work[device_of(piece)].push_back({piece.address, piece.length});
      }
    }
    for (const auto& [device, addresses] : work) {
      if (cuda::checksum_fallback(device)) continue;
      results_[device].values = cuda::checksums(device, addresses);
    }
  }

  std::optional<uint32_t> take(const Piece& piece) {
    if (piece.kind != MemoryKind::kCuda) return std::nullopt;
    const auto found = results_.find(device_of(piece));
    if (found == results_.end()) return std::nullopt;
    return found->second.values[found->second.taken++];
  }

 private:
  struct Results {
    std::vector<uint32_t> values;
    size_t taken = 0;
  };

  int device_of(const Piece& piece) const { return region_.segments()[piece.segment].device; }

  const Region& region_;
  std::map<int, Results> results_;
};

}  // namespace

Region::Region(std::vector<Segment> segments, bool writable) : writable_(writable) {
  for (Segment& segment : segments) {
    const uint64_t length = segment.length;
    if (length == 0) continue;
    if (segment.kind == MemoryKind::kCuda) has_gpu_memory_ = true;
    if (!segments_.empty() && continues(segments_.back(), segment)) {
      segments_.back().length += length;
    } else {
      starts_.push_back(size_);
      segments_.push_back(std::move(segment));
    }
    size_ += length;
  }
}

void Region::pieces(uint64_t offset, uint64_t length, std::vector<Piece>& out) const {
  if (offset > size_ || length > size_ - offset) throw std::out_of_range("outside the region");
  out.clear();
  size_t index = std::upper_bound(starts_.begin(), starts_.end(), offset) - starts_.begin() - 1;
  for (; length > 0; ++index) {
    const Segment& segment = segments_[index];
    const uint64_t skip = offset - starts_[index];
    const uint64_t count = std::min(length, segment.length - skip);
    out.push_back({index, segment.kind, segment.address + skip, count});
    offset += count;
    length -= count;
  }
}

void Region::read(uint64_t offset, uint64_t length, void* into) const {
  std::vector<Piece> parts;
  pieces(offset, length, parts);
  if (any_on_gpu(parts)) {
    staged_read(*this, offset, length, into);
    return;
  }
  auto* next = static_cast<uint8_t*>(into);
  for (const Piece& piece : parts) {
    if (piece.kind == MemoryKind::kFile) {
      segments_[piece.segment].file->read(piece.address, piece.length, next);
    } else {
      std::memcpy(next, host_pointer(piece.address), piece.length);
    }
    next += piece.length;
  }
}

void Region::write(uint64_t offset, uint64_t length, const void* from) {
  require_writable();
  std::vector<Piece> parts;
  pieces(offset, length, parts);
  if (any_on_gpu(parts)) {
    staged_write(*this, offset, length, from);
    return;
  }
  const auto* next = static_cast<const uint8_t*>(from);
  for (const Piece& piece : parts) {
    if (piece.kind == MemoryKind::kFile) {
      segments_[piece.segment].file->write(piece.address, piece.length, next);
    } else {
      std::memcpy(host_pointer(piece.address), next, piece.length);
    }
    next += piece.length;
  }
}

void Region::require_writable() const {
  if (!writable_) throw StorageError("these weights are read-only");
}

uint32_t Region::checksum(uint64_t offset, uint64_t length) const {
  return checksums({{offset, length}}).front();
}

std::vector<uint32_t> Region::checksums(const std::vector<Range>& ranges) const {
  GpuChecksums on_gpu(*this, ranges);
  std::vector<uint32_t> results;
  std::vector<Piece> parts;
  for (const Range& range : ranges) {
    pieces(range.offset, range.length, parts);
    uint64_t offset = range.offset;
    uint32_t crc = 0;
    for (const Piece& piece : parts) {
      const std::optional<uint32_t> known = on_gpu.take(piece);
      crc = known ? crc32c_combine(crc, *known, piece.length)
                  : checksum_on_cpu(*this, piece, offset, crc);
      offset += piece.length;
    }
    results.push_back(crc);
  }
  return results;
}

std::shared_ptr<void> Region::attachment(const void* owner,
                                         const std::function<std::shared_ptr<void>()>& make) {
  const std::lock_guard lock(attachments_mutex_);
  std::shared_ptr<void>& found = attachments_[owner];
  if (!found) found = make();
  return found;
}

}  // namespace rdmap2p
