// The GPU's checksum kernel. The driver compiles it for the card at hand.
#pragma once

namespace rdmap2p::cuda {

// One warp does one job: it feeds the job's bytes to a CRC register that starts at zero.
//
//   job:    u64 address; u32 length; u32 result. Either the length is below 4, or address and
//           length are both multiples of 4.
//   tables: the 1,024 words of a crc::Multiplier for 128 bytes, then a factor for each lane.
//
// The lanes read 128 adjacent bytes at a time. Rows are counted from the job's end, because zeros
// in front change nothing. So lane i's last word always starts 128 - 4i bytes before the end,
// and its factor moves it that far.
constexpr const char* kChecksumPtx = R"(
.version 6.3
.target sm_50
.address_size 64

.visible .entry crc32c(.param .u64 jobs, .param .u64 tables, .param .u32 count)
{
  .reg .pred %yes;
  .reg .b32 %lane, %index, %length, %at, %state, %word, %factor, %sum, %a, %b;
  .reg .b64 %job, %table, %data, %pointer;

  mov.u32 %lane, %tid.x;
  mov.u32 %a, %ctaid.x;
  mov.u32 %b, %ntid.x;
  mad.lo.u32 %index, %a, %b, %lane;
  shr.u32 %index, %index, 5;
  and.b32 %lane, %lane, 31;
  ld.param.u32 %a, [count];
  setp.ge.u32 %yes, %index, %a;
  @%yes ret;

  ld.param.u64 %job, [jobs];
  cvta.to.global.u64 %job, %job;
  ld.param.u64 %table, [tables];
  cvta.to.global.u64 %table, %table;
  mad.wide.u32 %job, %index, 16, %job;
  ld.global.u64 %data, [%job];
  cvta.to.global.u64 %data, %data;
  ld.global.u32 %length, [%job+8];
  mov.u32 %state, 0;
  setp.lt.u32 %yes, %length, 4;
  @%yes bra FEW_BYTES;

  mad.lo.u32 %at, %lane, 4, %length;
  and.b32 %at, %at, 127;
NEXT_WORD:
  setp.ge.u32 %yes, %at, %length;
  @%yes bra SCALE;
  mad.wide.u32 %pointer, %at, 1, %data;
  ld.global.u32 %word, [%pointer];
  and.b32 %a, %state, 255;
  mad.wide.u32 %pointer, %a, 4, %table;
  ld.global.nc.u32 %a, [%pointer];
  xor.b32 %word, %word, %a;
  bfe.u32 %a, %state, 8, 8;
  mad.wide.u32 %pointer, %a, 4, %table;
  ld.global.nc.u32 %a, [%pointer+1024];
  xor.b32 %word, %word, %a;
  bfe.u32 %a, %state, 16, 8;
  mad.wide.u32 %pointer, %a, 4, %table;
  ld.global.nc.u32 %a, [%pointer+2048];
  xor.b32 %word, %word, %a;
  shr.u32 %a, %state, 24;
  mad.wide.u32 %pointer, %a, 4, %table;
  ld.global.nc.u32 %a, [%pointer+3072];
  xor.b32 %state, %word, %a;
  add.u32 %at, %at, 128;
  bra NEXT_WORD;

  // The last lane takes them, as the end of one word.
FEW_BYTES:
  setp.ne.u32 %yes, %lane, 31;
  @%yes bra SCALE;
  mov.u32 %at, 0;
NEXT_BYTE:
  setp.ge.u32 %yes, %at, %length;
  @%yes bra SCALE;
  mad.wide.u32 %pointer, %at, 1, %data;
  ld.global.u8 %a, [%pointer];
  shl.b32 %a, %a, 24;
  shr.u32 %state, %state, 8;
  xor.b32 %state, %state, %a;
  add.u32 %at, %at, 1;
  bra NEXT_BYTE;

  // sum = crc::multiply(factor, state)
SCALE:
  mad.wide.u32 %pointer, %lane, 4, %table;
  ld.global.nc.u32 %factor, [%pointer+4096];
  mov.u32 %sum, 0;
NEXT_BIT:
  setp.ge.u32 %yes, %factor, 0x80000000;
  @%yes xor.b32 %sum, %sum, %state;
  and.b32 %a, %state, 1;
  shr.u32 %state, %state, 1;
  setp.ne.u32 %yes, %a, 0;
  @%yes xor.b32 %state, %state, 0x82f63b78;
  shl.b32 %factor, %factor, 1;
  setp.ne.u32 %yes, %factor, 0;
  @%yes bra NEXT_BIT;

  shfl.sync.bfly.b32 %a, %sum, 16, 31, 0xffffffff;
  xor.b32 %sum, %sum, %a;
  shfl.sync.bfly.b32 %a, %sum, 8, 31, 0xffffffff;
  xor.b32 %sum, %sum, %a;
  shfl.sync.bfly.b32 %a, %sum, 4, 31, 0xffffffff;
  xor.b32 %sum, %sum, %a;
  shfl.sync.bfly.b32 %a, %sum, 2, 31, 0xffffffff;
  xor.b32 %sum, %sum, %a;
  shfl.sync.bfly.b32 %a, %sum, 1, 31, 0xffffffff;
  xor.b32 %sum, %sum, %a;
  setp.ne.u32 %yes, %lane, 0;
  @%yes ret;
  st.global.u32 [%job+12], %sum;
  ret;
}
)";

}  // namespace rdmap2p::cuda
