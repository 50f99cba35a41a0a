// RDMA devices and their ports.
#pragma once

#include <atomic>
#include <map>
#include <string>
#include <vector>

#include "transport/verbs/library.h"

namespace rdmap2p::verbs {

/// What the library says about one port. A device that cannot be opened has port 0 and `error`.
struct PortInfo {
  std::string device;
  std::string sysfs;  ///< The device's folder.
  std::string error;
  bool reliable = false;  ///< InfiniBand or RoCE, whose RC queue pairs connect by GID or LID.
  int port = 0;
  int state = 0;
  bool ethernet = false;
  int mtu = 0;  ///< Bytes.
  int lid = 0;
  uint32_t max_message = 0;
  std::map<int, ibv::Gid> gids;  ///< By index, without the holes.
};

/// Every port of every device. Throws VerbsError without libibverbs.
std::vector<PortInfo> list_ports();

/// How to reach a port.
struct PortAddress {
  ibv::Gid gid{};
  uint16_t lid = 0;
  uint8_t mtu = 0;  ///< The verbs enum.
  bool ethernet = false;
  bool needs_grh = false;
};

struct RailSettings {
  std::string device;
  uint8_t port = 1;
  uint8_t gid_index = 0;
  uint8_t traffic_class = 0;
  uint8_t service_level = 0;
  uint16_t pkey_index = 0;
  bool require_gpudirect = false;  ///< Fail a transfer rather than stage GPU memory.
};

/// One open port. Everything made on it keeps it alive. Thread-safe.
class Rail {
 public:
  /// Throws VerbsError.
  explicit Rail(RailSettings settings);

  const RailSettings& settings() const { return settings_; }
  const PortAddress& address() const { return address_; }
  ibv::Context* context() const { return context_.get(); }
  uint32_t max_message() const { return max_message_; }

  ibv::AhAttr route_to(const PortAddress& peer) const;

  /// Never 0, and never the same twice.
  uint64_t next_id() { return ++last_id_; }

 private:
  RailSettings settings_;
  Handle<ibv::Context> context_;
  PortAddress address_;
  uint32_t max_message_ = 0;
  std::atomic<uint64_t> last_id_{0};
};

}  // namespace rdmap2p::verbs
