#include "memory/crc32c.h"

#include "memory/crc32c_kernels.h"
#include "memory/crc32c_math.h"

namespace rdmap2p {

uint32_t crc32c(const void* data, size_t length, uint32_t crc) {
  static const auto update = crc::kernels().front().update;
  return ~update(~crc, static_cast<const uint8_t*>(data), length);
}

uint32_t crc32c_combine(uint32_t first, uint32_t second, uint64_t second_length) {
  return crc::multiply(first, crc::zeros(second_length)) ^ second;
}

}  // namespace rdmap2p
