#include "transport/verbs/rail.h"

#include <algorithm>
#include <utility>

namespace rdmap2p::verbs {
namespace {

class DeviceList {
 public:
  DeviceList() : list_(library().get_device_list(&count_), library().free_device_list) {
    // ENOSYS: the kernel has no RDMA, which is the same as having no device.
    if (!list_ && errno != ENOSYS) throw VerbsError("ibv_get_device_list", errno);
  }
  ibv::Device** begin() const { return list_.get(); }
  ibv::Device** end() const { return list_ ? list_.get() + count_ : nullptr; }

 private:
  int count_ = 0;
  std::unique_ptr<ibv::Device*, void (*)(ibv::Device**)> list_;
};

Handle<ibv::Context> open_device(ibv::Device* device) {
  return own("ibv_open_device", library().open_device(device), library().close_device);
}

Handle<ibv::Context> open_named(const std::string& name) {
  for (ibv::Device* device : DeviceList()) {
    if (name == device->name.data()) return open_device(device);
  }
  throw VerbsError("there is no RDMA device " + name);
}

ibv::PortAttr query_port(ibv::Context* context, uint8_t port) {
  ibv::PortAttr attr{};  // The exported call fills only an older, shorter struct.
  check("ibv_query_port", library().query_port(context, port, &attr));
  return attr;
}

void describe_ports(ibv::Device* device, PortInfo info, std::vector<PortInfo>& out) {
  const auto context = open_device(device);
  ibv::DeviceAttr attr{};
  check("ibv_query_device", library().query_device(context.get(), &attr));
  for (info.port = 1; info.port <= attr.phys_port_cnt; ++info.port) {
    const auto number = static_cast<uint8_t>(info.port);
    const ibv::PortAttr port = query_port(context.get(), number);
    info.state = port.state;
    info.ethernet = port.link_layer == ibv::kLinkLayerEthernet;
    info.mtu = 128 << port.active_mtu;
    info.lid = port.lid;
    info.max_message = port.max_msg_sz;
    info.gids.clear();
    // A route names its GID in 8 bits.
    for (int index = 0; index < std::min(port.gid_tbl_len, 256); ++index) {
      ibv::Gid gid{};
      if (library().query_gid(context.get(), number, index, &gid) == 0 && gid != ibv::Gid{}) {
        info.gids[index] = gid;
      }
    }
    out.push_back(info);
  }
}

uint16_t gid_word(const ibv::Gid& gid, size_t byte) {
  return static_cast<uint16_t>(gid.at(byte) << 8 | gid.at(byte + 1));
}

}  // namespace

std::vector<PortInfo> list_ports() {
  std::vector<PortInfo> ports;
  for (ibv::Device* device : DeviceList()) {
    PortInfo info;
    info.device = device->name.data();
    info.sysfs = device->ibdev_path.data();
    info.reliable = device->transport_type == ibv::kTransportIb;
    try {
      describe_ports(device, info, ports);
    } catch (const VerbsError& error) {
      info.error = error.what();
      ports.push_back(info);
    }
  }
  return ports;
}

Rail::Rail(RailSettings settings)
    : settings_(std::move(settings)), context_(open_named(settings_.device)) {
  const ibv::PortAttr port = query_port(context(), settings_.port);
  if (port.state != ibv::kPortActive) throw VerbsError("the port is not active");
  check("ibv_query_gid",
        library().query_gid(context(), settings_.port, settings_.gid_index, &address_.gid));
  address_.lid = port.lid;
  address_.mtu = static_cast<uint8_t>(port.active_mtu);
  address_.ethernet = port.link_layer == ibv::kLinkLayerEthernet;
  address_.needs_grh = (port.flags & ibv::kPortGrhRequired) != 0;
  max_message_ = port.max_msg_sz;
}

ibv::AhAttr Rail::route_to(const PortAddress& peer) const {
  ibv::AhAttr route{};
  route.port_num = settings_.port;
  route.sl = settings_.service_level;
  bool global = address_.ethernet || address_.needs_grh || peer.needs_grh;
  if (!address_.ethernet) {
    route.dlid = peer.lid;
    // An InfiniBand prefix holds the port's routable LID in bytes 4-5 and its subnet in 6-7.
    const uint16_t routable_lid = gid_word(peer.gid, 4);
    const bool same_subnet =
        std::equal(peer.gid.begin(), peer.gid.begin() + 4, address_.gid.begin()) &&
        gid_word(peer.gid, 6) == gid_word(address_.gid, 6);
    if (!same_subnet && routable_lid != 0) route.dlid = routable_lid;
    global = global || !same_subnet;
  }
  if (global) {
    route.is_global = 1;
    route.grh.dgid = peer.gid;
    route.grh.sgid_index = settings_.gid_index;
    route.grh.hop_limit = 255;
    route.grh.traffic_class = settings_.traffic_class;
  }
  return route;
}

}  // namespace rdmap2p::verbs
