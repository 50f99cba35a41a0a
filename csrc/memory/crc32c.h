#pragma once

#include <cstddef>
#include <cstdint>

namespace rdmap2p {

/// CRC32C (Castagnoli) of host memory. Pass an earlier result as `crc` to continue it.
uint32_t crc32c(const void* data, size_t length, uint32_t crc = 0);

/// The checksum of A followed by B, from theirs and B's length.
uint32_t crc32c_combine(uint32_t first, uint32_t second, uint64_t second_length);

}  // namespace rdmap2p
