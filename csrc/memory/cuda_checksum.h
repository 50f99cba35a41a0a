// CRC32C of GPU memory, computed on the GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "memory/region.h"

namespace rdmap2p::cuda {

/// Why this GPU's memory must be read back to be checksummed, if it must. The first call loads
/// the kernel and checks it against the CPU.
std::optional<std::string> checksum_fallback(int device);

/// The checksum of each range of device addresses, in as few launches as possible.
/// Only for a GPU with no checksum_fallback().
std::vector<uint32_t> checksums(int device, const std::vector<Range>& ranges);

}  // namespace rdmap2p::cuda
