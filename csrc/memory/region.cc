#include "memory/region.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "memory/crc32c.h"
#include "memory/file.h"

namespace rdmap2p {
namespace {

// Small enough to stay in the cache between reading and checksumming.
constexpr uint64_t kFileChunk = 256 << 10;

bool continues(const Segment& first, const Segment& second) {
  return first.kind == second.kind && first.device == second.device && first.file == second.file &&
         first.address + first.length == second.address;
}

uint32_t checksum_file(const File& file, const Piece& piece, uint32_t crc) {
  std::vector<uint8_t> chunk(std::min(piece.length, kFileChunk));
  for (uint64_t done = 0; done < piece.length; done += chunk.size()) {
    const uint64_t count = std::min<uint64_t>(chunk.size(), piece.length - done);
    file.read(piece.address + done, count, chunk.data());
    crc = crc32c(chunk.data(), count, crc);
  }
  return crc;
}

}  // namespace

Region::Region(std::vector<Segment> segments, bool writable) : writable_(writable) {
  for (Segment& segment : segments) {
    const uint64_t length = segment.length;
    if (length == 0) continue;
    if (segment.kind == MemoryKind::kCuda) throw StorageError("GPU memory is not supported");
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
  if (!writable_) throw StorageError("these weights are read-only");
  std::vector<Piece> parts;
  pieces(offset, length, parts);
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

uint32_t Region::checksum(uint64_t offset, uint64_t length) const {
  std::vector<Piece> parts;
  pieces(offset, length, parts);
  uint32_t crc = 0;
  for (const Piece& piece : parts) {
    crc = piece.kind == MemoryKind::kFile
              ? checksum_file(*segments_[piece.segment].file, piece, crc)
              : crc32c(host_pointer(piece.address), piece.length, crc);
  }
  return crc;
}

std::shared_ptr<void> Region::attachment(const void* owner,
                                         const std::function<std::shared_ptr<void>()>& make) {
  const std::lock_guard lock(attachments_mutex_);
  std::shared_ptr<void>& found = attachments_[owner];
  if (!found) found = make();
  return found;
}

}  // namespace rdmap2p
