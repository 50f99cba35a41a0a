#include "memory/crc32c_kernels.h"

#include <cstring>

#include "memory/crc32c_math.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace rdmap2p::crc {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

uint64_t word_at(const uint8_t* data) {
  uint64_t word = 0;
  std::memcpy(&word, data, sizeof word);
  return word;
}

uint32_t by_table(uint32_t state, const uint8_t* data, size_t length) {
  static constexpr Multiplier kPast8(zeros(8));
  static constexpr Multiplier kPast4(zeros(4));
  for (; length >= 8; data += 8, length -= 8) {
    const uint64_t word = word_at(data);
    state = kPast8(state ^ static_cast<uint32_t>(word)) ^ kPast4(static_cast<uint32_t>(word >> 32));
  }
  for (; length > 0; ++data, --length) state = (state >> 8) ^ kPast4((state ^ *data) << 24);
  return state;
}

#if defined(__x86_64__)

#define RDMAP2P_CRC_TARGET __attribute__((target("sse4.2")))
RDMAP2P_CRC_TARGET uint64_t feed_word(uint64_t state, uint64_t word) {
  return _mm_crc32_u64(state, word);
}
RDMAP2P_CRC_TARGET uint32_t feed_byte(uint32_t state, uint8_t byte) {
  return _mm_crc32_u8(state, byte);
}

#elif defined(__aarch64__)

// Assembly, because compilers disagree on how to enable the intrinsics for one function.
#define RDMAP2P_CRC_TARGET
uint64_t feed_word(uint64_t state, uint64_t word) {
  asm(".arch_extension crc\n crc32cx %w0, %w0, %x1" : "+r"(state) : "r"(word));
  return state;
}
uint32_t feed_byte(uint32_t state, uint8_t byte) {
  asm(".arch_extension crc\n crc32cb %w0, %w0, %w1" : "+r"(state) : "r"(byte));
  return state;
}

#endif

#ifdef RDMAP2P_CRC_TARGET

// The instruction takes three cycles but a new one can start in each, so run three stripes.
RDMAP2P_CRC_TARGET uint32_t by_instruction(uint32_t state, const uint8_t* data, size_t length) {
  constexpr size_t kStripe = 1344;  // Three of them nearly fill a page.
  static constexpr Multiplier kPastStripe(zeros(kStripe));
  for (; length >= 3 * kStripe; data += 3 * kStripe, length -= 3 * kStripe) {
    uint64_t first = state;
    uint64_t second = 0;
    uint64_t third = 0;
    for (size_t at = 0; at < kStripe; at += 8) {
      first = feed_word(first, word_at(data + at));
      second = feed_word(second, word_at(data + kStripe + at));
      third = feed_word(third, word_at(data + 2 * kStripe + at));
    }
    state = kPastStripe(kPastStripe(first) ^ second) ^ third;
  }
  for (; length >= 8; data += 8, length -= 8) state = feed_word(state, word_at(data));
  for (; length > 0; ++data, --length) state = feed_byte(state, *data);
  return state;
}

#endif

#if defined(__x86_64__)

#define RDMAP2P_FOLD_TARGET __attribute__((target("sse4.2,avx512f,vpclmulqdq")))

// Moves each 128-bit lane kBytes further along the message, and adds the bytes found there.
template <uint64_t kBytes>
RDMAP2P_FOLD_TARGET __m512i fold(__m512i lanes, __m512i next) {
  // A carry-less product of reversed operands, one of them 32 bits wide, gains a factor x^33.
  constexpr int64_t kEarly = power(8 * kBytes + 64 - 33);
  constexpr int64_t kLate = power(8 * kBytes - 33);
  constexpr int kXorOfThree = 0x96;
  const __m512i factors = _mm512_set4_epi64(kLate, kEarly, kLate, kEarly);
  return _mm512_ternarylogic_epi64(_mm512_clmulepi64_epi128(lanes, factors, 0x00),
                                   _mm512_clmulepi64_epi128(lanes, factors, 0x11), next,
                                   kXorOfThree);
}

RDMAP2P_FOLD_TARGET uint32_t by_folding(uint32_t state, const uint8_t* data, size_t length) {
  constexpr size_t kLine = 64;
  constexpr size_t kRound = 4 * kLine;
  if (length < 2 * kRound) return by_instruction(state, data, length);

  const size_t head = -reinterpret_cast<uintptr_t>(data) % kLine;
  state = by_instruction(state, data, head);
  const uint8_t* const end = data + length;
  data += head;

  __m512i a = _mm512_xor_si512(_mm512_load_si512(data), _mm512_maskz_set1_epi64(1, state));
  __m512i b = _mm512_load_si512(data + kLine);
  __m512i c = _mm512_load_si512(data + 2 * kLine);
  __m512i d = _mm512_load_si512(data + 3 * kLine);
  for (data += kRound; static_cast<size_t>(end - data) >= kRound; data += kRound) {
    a = fold<kRound>(a, _mm512_load_si512(data));
    b = fold<kRound>(b, _mm512_load_si512(data + kLine));
    c = fold<kRound>(c, _mm512_load_si512(data + 2 * kLine));
    d = fold<kRound>(d, _mm512_load_si512(data + 3 * kLine));
  }
  // What is left is a 64-byte message with the same checksum as everything so far.
  std::array<uint8_t, kLine> rest{};
  _mm512_storeu_si512(rest.data(), fold<2 * kLine>(fold<kLine>(a, b), fold<kLine>(c, d)));
  _mm256_zeroupper();
  return by_instruction(by_instruction(0, rest.data(), kLine), data, end - data);
}

#endif

std::vector<Kernel> detect() {
  std::vector<Kernel> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) {
    found.push_back({"avx512", by_folding});
  }
  if (__builtin_cpu_supports("sse4.2")) found.push_back({"sse4.2", by_instruction});
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_CRC32) != 0) found.push_back({"armv8", by_instruction});
#endif
  found.push_back({"table", by_table});
  return found;
}

}  // namespace

const std::vector<Kernel>& kernels() {
  static const std::vector<Kernel> found = detect();
  return found;
}

}  // namespace rdmap2p::crc
