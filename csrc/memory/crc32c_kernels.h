// The ways to compute CRC32C on a CPU. One build has them all, and picks at run time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace rdmap2p::crc {

struct Kernel {
  const char* name;
  /// Feeds bytes to a CRC register, without the inversions before and after.
  uint32_t (*update)(uint32_t state, const uint8_t* data, size_t length);
};

/// Those that this CPU can run, fastest first. The last one runs anywhere.
const std::vector<Kernel>& kernels();

}  // namespace rdmap2p::crc
