// A strict stand-in for libibverbs, built on the real header: NICs and a fabric in one process.
//
// It is for what Soft-RoCE lacks: InfiniBand addressing and GPU memory. Requests complete later,
// on a thread, with no order between queue pairs. A broken rule aborts with a message.
// tests/support/fake_verbs.py lists its switches.
#pragma once

#include <infiniband/verbs.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace fake_verbs {

struct Device : ibv_device {
  std::string kind;  ///< ib, far (InfiniBand in another subnet), roce, down, efa or locked.
  int index = 0;
  int fabric = 0;  ///< Devices on different fabrics cannot reach each other.
  bool cut = false;

  bool ethernet() const { return kind == "roce"; }
  uint16_t lid() const { return static_cast<uint16_t>(index + 1); }
  /// Zero for a hole.
  ibv_gid gid(int at) const;
};

inline Device& device_of(ibv_context* context) { return *static_cast<Device*>(context->device); }

struct Mr : ibv_mr {
  uint64_t iova = 0;
  unsigned access = 0;
  bool on_gpu = false;
};

struct Cq : ibv_cq {
  std::deque<ibv_wc> entries;
  bool armed = false;
  int unacknowledged = 0;
  int reserved = 0;  ///< By its queue pairs' slots.
};

struct Channel : ibv_comp_channel {
  std::deque<Cq*> events;
};

struct Work {
  ibv_send_wr request;
  ibv_sge sge;  ///< Empty when the request had none.
};

struct Qp : ibv_qp {
  ibv_qp_cap cap{};
  ibv_qp_attr attr{};
  std::deque<Work> sends;
  std::deque<Work> receives;
  uint32_t unpolled_sends = 0;
};

struct Fabric {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Device> devices;
  std::map<uint32_t, Mr*> registrations;  ///< By local key; the remote key is one more.
  std::map<uint32_t, Qp*> queue_pairs;
  std::map<const void*, int> children;
  std::map<std::string, int64_t> counters;
  uint32_t last_number = 0;
};

Fabric& fabric();
void require(bool condition, const char* rule);
/// The value of FAKE_VERBS_<name>, or "".
std::string setting(const std::string& name);
/// Whether FAKE_VERBS_FAIL lists the call; if so errno is set.
bool must_fail(const char* call);

/// A function of the CUDA stand-in, or null where that is not loaded.
void* cuda_symbol(const char* name);

// These need the lock.
void flush(Qp& qp);
void start_nic();

int post_send(ibv_qp* qp, ibv_send_wr* request, ibv_send_wr** bad);
int post_recv(ibv_qp* qp, ibv_recv_wr* request, ibv_recv_wr** bad);
int poll_cq(ibv_cq* cq, int count, ibv_wc* out);
int req_notify_cq(ibv_cq* cq, int solicited_only);

}  // namespace fake_verbs
