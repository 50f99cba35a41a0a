// Registers one allocation on the highest rung that works.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "transport/link.h"
#include "transport/verbs/domain.h"

namespace rdmap2p::verbs {

struct Rung {
  Path path = Path::kStaged;
  std::optional<Registration> registration;  ///< Unless staged.
  std::string reasons;                       ///< Why the higher rungs failed.
};

/// Host memory is direct or staged. GPU memory is dma-buf, peermem or staged.
Rung climb_down(const std::shared_ptr<Domain>& domain, const Segment& memory, Access access);

}  // namespace rdmap2p::verbs
