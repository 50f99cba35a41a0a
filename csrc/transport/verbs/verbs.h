// The ibverbs transport. records.h has its protocol.
#pragma once

#include <memory>

#include "common/fd.h"
#include "transport/link.h"
#include "transport/verbs/channel.h"

namespace rdmap2p::verbs {

/// Both take a channel that has passed its probe, and a non-blocking socket to the same peer.
std::shared_ptr<Inlet> make_inlet(std::unique_ptr<Channel> channel, Fd socket);
std::shared_ptr<Outlet> make_outlet(std::unique_ptr<Channel> channel, Fd socket);

}  // namespace rdmap2p::verbs
