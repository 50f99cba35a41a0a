// What the sanitizers should see of the schedules. tests/schedule has their full properties.
#include "schedule/schedule.h"

#include <gtest/gtest.h>

#include <limits>
#include <set>

namespace rdmap2p {
namespace {

void expect_each_block_once(const Schedule& schedule, uint32_t rank, uint64_t blocks) {
  std::set<uint64_t> seen;
  for (const uint32_t sender : schedule.senders(rank)) {
    for (auto next = schedule.next(rank, sender, 0); next;
         next = schedule.next(rank, sender, next->step + 1)) {
      ASSERT_LT(next->block, blocks);
      ASSERT_LT(next->step, schedule.steps());
      ASSERT_TRUE(seen.insert(next->block).second);
    }
  }
  ASSERT_EQ(seen.size(), blocks);
}

TEST(Schedule, EveryRankGetsEachBlockOnceUpToTheLargestGroup) {
  constexpr uint32_t kLargest = std::numeric_limits<uint32_t>::max();
  for (const auto algorithm :
       {Algorithm::kBinomial, Algorithm::kChain, Algorithm::kTree, Algorithm::kSequential}) {
    for (const uint32_t size : {2U, 3U, 1023U, 1025U, kLargest / 2 + 2, kLargest}) {
      for (const uint32_t rank : {1U, size / 3 + 1, size / 2, size - 1}) {
        SCOPED_TRACE(testing::Message() << "rank " << rank << " of " << size);
        expect_each_block_once(Schedule(algorithm, size, 70), rank, 70);
      }
    }
  }
}

}  // namespace
}  // namespace rdmap2p
