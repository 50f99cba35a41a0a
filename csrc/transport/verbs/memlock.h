// How much more memory this process may register.
#pragma once

#include <cstdint>
#include <optional>

namespace rdmap2p::verbs {

struct Memlock {
  uint64_t limit = 0;
  uint64_t free = 0;  ///< What the kernel has not yet counted against the limit.
};

/// Nothing where the limit is infinite or the process is exempt.
std::optional<Memlock> memlock();

}  // namespace rdmap2p::verbs
