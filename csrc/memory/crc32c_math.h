// Polynomials modulo the CRC32C generator, bit-reversed: bit 31 is x^0.
#pragma once

#include <array>
#include <cstdint>

namespace rdmap2p::crc {

constexpr uint32_t kPolynomial = 0x82f63b78;
constexpr uint32_t kOne = 0x80000000;

constexpr uint32_t times_x(uint32_t a) { return (a >> 1) ^ ((a & 1) != 0 ? kPolynomial : 0); }

constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a != 0; a <<= 1) {
    if ((a & kOne) != 0) product ^= b;
    b = times_x(b);
  }
  return product;
}

/// Entry i is x^(2^i), for enough i to move past 2^64 bytes.
inline constexpr std::array<uint32_t, 67> kSquares = [] {
  std::array<uint32_t, 67> squares{times_x(kOne)};
  for (size_t i = 1; i < squares.size(); ++i) squares[i] = multiply(squares[i - 1], squares[i - 1]);
  return squares;
}();

/// x^(count * 2^scale), for a scale up to 3.
constexpr uint32_t power(uint64_t count, size_t scale = 0) {
  uint32_t result = kOne;
  for (; count != 0; count >>= 1, ++scale) {
    if ((count & 1) != 0) result = multiply(result, kSquares[scale]);
  }
  return result;
}

/// The factor that feeding `bytes` zero bytes applies to a CRC register.
constexpr uint32_t zeros(uint64_t bytes) { return power(bytes, 3); }

/// Multiplies by one constant with four look-ups.
class Multiplier {
 public:
  constexpr explicit Multiplier(uint32_t factor) {
    for (uint32_t i = 0; i < table_.size(); ++i) {
      table_[i] = multiply((i % 256) << (8 * (i / 256)), factor);
    }
  }

  constexpr uint32_t operator()(uint32_t a) const {
    return table_[a & 255] ^ table_[256 + ((a >> 8) & 255)] ^ table_[512 + ((a >> 16) & 255)] ^
           table_[768 + (a >> 24)];
  }

 private:
  std::array<uint32_t, 1024> table_{};
};

}  // namespace rdmap2p::crc
