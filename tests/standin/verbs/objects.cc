// Making and freeing verbs objects, in an order that the real library would accept.

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>

#include "fabric.h"

#undef ibv_reg_mr

namespace fake_verbs {
namespace {

using Lock = std::lock_guard<std::mutex>;

template <typename T>
T* create(std::initializer_list<const void*> parents) {
  for (const void* parent : parents) ++fabric().children[parent];
  ++fabric().counters["objects"];
  return new T{};
}

template <typename T>
int destroy(T* object, std::initializer_list<const void*> parents) {
  require(fabric().children[object] == 0, "an object is freed after those made on it");
  fabric().children.erase(object);
  for (const void* parent : parents) --fabric().children[parent];
  --fabric().counters["objects"];
  delete object;
  return 0;
}

ibv_mr* refuse(int error) {
  errno = error;
  return nullptr;
}

ibv_mr* add_registration(ibv_pd* pd, uint64_t iova, size_t length, unsigned access, bool on_gpu) {
  require(length > 0, "a registration is not empty");
  require((access & IBV_ACCESS_REMOTE_WRITE) == 0 || (access & IBV_ACCESS_LOCAL_WRITE) != 0,
          "remote write comes with local write");
  const Lock lock(fabric().mutex);
  Mr* mr = create<Mr>({pd});
  mr->pd = pd;
  mr->iova = iova;
  mr->length = length;
  mr->access = access;
  mr->on_gpu = on_gpu;
  mr->lkey = fabric().last_number += 2;
  mr->rkey = mr->lkey + 1;
  fabric().registrations[mr->lkey] = mr;
  ++fabric().counters[on_gpu ? "gpu_registrations" : "host_registrations"];
  return mr;
}

int mask_for(ibv_qp_state from, ibv_qp_state to) {
  if (to == IBV_QPS_ERR) return 0;
  if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) {
    return IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  }
  if (from == IBV_QPS_INIT && to == IBV_QPS_RTR) {
    return IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  }
  if (from == IBV_QPS_RTR && to == IBV_QPS_RTS) {
    return IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_TIMEOUT;
  }
  require(from == IBV_QPS_RTS && to == IBV_QPS_RTS, "states go INIT, RTR, RTS");
  return IBV_QP_ACCESS_FLAGS;
}

}  // namespace

extern "C" {

int ibv_close_device(ibv_context* context) {
  const Lock lock(fabric().mutex);
  return destroy(context, {});
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  if (must_fail("ibv_alloc_pd")) return nullptr;
  const Lock lock(fabric().mutex);
  auto* pd = create<ibv_pd>({context});
  pd->context = context;
  return pd;
}

int ibv_dealloc_pd(ibv_pd* pd) {
  const Lock lock(fabric().mutex);
  return destroy(pd, {pd->context});
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* start, size_t length, uint64_t iova, unsigned access) {
  require(iova == reinterpret_cast<uint64_t>(start), "iova is the address");
  if (must_fail("ibv_reg_mr")) return nullptr;
  auto* is_device =
      reinterpret_cast<int (*)(uint64_t, uint64_t)>(cuda_symbol("fake_cuda_is_device"));
  const int device = is_device == nullptr ? 0 : is_device(iova, length);
  require(device == 0 || (access & IBV_ACCESS_LOCAL_WRITE) != 0,
          "a GPU address is registered writable, so that the kernel cannot force host pages in");
  if (device < 0 || (device > 0 && !setting("NO_PEERMEM").empty())) return refuse(EFAULT);
  const std::string limit = setting("MAX_REGISTRATION");
  if (!limit.empty() && length > std::stoull(limit)) return refuse(ENOMEM);
  return add_registration(pd, iova, length, access, device > 0);
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* start, size_t length, int access) {
  return ibv_reg_mr_iova2(pd, start, length, reinterpret_cast<uint64_t>(start), access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd,
                          int access) {
  if (!setting("NO_DMA_BUF").empty()) return refuse(EOPNOTSUPP);
  auto* address = reinterpret_cast<uint64_t (*)(int, uint64_t, uint64_t)>(
      cuda_symbol("fake_cuda_dma_buf_address"));
  require(address != nullptr && address(fd, offset, length) == iova,
          "the offset into a dma-buf is where iova lies");
  return add_registration(pd, iova, length, access, true);
}

int ibv_dereg_mr(ibv_mr* mr) {
  const Lock lock(fabric().mutex);
  fabric().registrations.erase(mr->lkey);
  return destroy(static_cast<Mr*>(mr), {mr->pd});
}

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  const Lock lock(fabric().mutex);
  auto* channel = create<Channel>({context});
  channel->context = context;
  channel->fd = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC | EFD_NONBLOCK);
  return channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const Lock lock(fabric().mutex);
  close(channel->fd);
  return destroy(static_cast<Channel*>(channel), {channel->context});
}

ibv_cq* ibv_create_cq(ibv_context* context, int size, void* /*cookie*/, ibv_comp_channel* channel,
                      int /*vector*/) {
  if (must_fail("ibv_create_cq")) return nullptr;
  const Lock lock(fabric().mutex);
  Cq* cq = create<Cq>({context, channel});
  cq->context = context;
  cq->channel = channel;
  cq->cqe = size;
  return cq;
}

int ibv_destroy_cq(ibv_cq* cq) {
  const Lock lock(fabric().mutex);
  require(static_cast<Cq*>(cq)->unacknowledged == 0, "a queue's events are acknowledged");
  return destroy(static_cast<Cq*>(cq), {cq->context, cq->channel});
}

int ibv_get_cq_event(ibv_comp_channel* base, ibv_cq** cq, void** cookie) {
  const Lock lock(fabric().mutex);
  auto* channel = static_cast<Channel*>(base);
  eventfd_t one = 0;
  require(eventfd_read(channel->fd, &one) == 0, "an event is read only when there is one");
  ++channel->events.front()->unacknowledged;
  *cq = channel->events.front();
  *cookie = nullptr;
  channel->events.pop_front();
  return 0;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
  const Lock lock(fabric().mutex);
  static_cast<Cq*>(cq)->unacknowledged -= static_cast<int>(count);
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* attr) {
  if (must_fail("ibv_create_qp")) return nullptr;
  require(attr->qp_type == IBV_QPT_RC && attr->send_cq == attr->recv_cq, "queue pairs are RC");
  const Lock lock(fabric().mutex);
  auto* cq = static_cast<Cq*>(attr->send_cq);
  cq->reserved += static_cast<int>(attr->cap.max_send_wr + attr->cap.max_recv_wr);
  require(cq->reserved <= cq->cqe, "a completion queue has room for every request");
  Qp* qp = create<Qp>({pd, cq});
  qp->context = pd->context;
  qp->pd = pd;
  qp->send_cq = qp->recv_cq = cq;
  qp->cap = attr->cap;
  qp->qp_num = fabric().last_number += 2;
  fabric().queue_pairs[qp->qp_num] = qp;
  ++fabric().counters["queue_pairs"];
  return qp;
}

int ibv_modify_qp(ibv_qp* base, ibv_qp_attr* attr, int mask) {
  if (must_fail("ibv_modify_qp")) return EINVAL;
  const Lock lock(fabric().mutex);
  Qp& qp = *static_cast<Qp*>(base);
  if (qp.state == IBV_QPS_ERR && attr->qp_state != IBV_QPS_ERR) return EINVAL;
  require(mask == (IBV_QP_STATE | mask_for(qp.state, attr->qp_state)),
          "a transition sets the attributes that it must");
  if ((mask & IBV_QP_AV) != 0) {
    qp.attr = *attr;
    qp.attr.qp_access_flags = 0;
    fabric().counters["service_level"] = attr->ah_attr.sl;
    fabric().counters["traffic_class"] = attr->ah_attr.grh.traffic_class;
    fabric().counters["gid_index"] = attr->ah_attr.grh.sgid_index;
  }
  if ((mask & IBV_QP_PKEY_INDEX) != 0) fabric().counters["pkey_index"] = attr->pkey_index;
  if ((mask & IBV_QP_ACCESS_FLAGS) != 0) qp.attr.qp_access_flags = attr->qp_access_flags;
  if ((mask & IBV_QP_SQ_PSN) != 0) qp.attr.sq_psn = attr->sq_psn;
  qp.state = attr->qp_state;
  if (qp.state == IBV_QPS_ERR) flush(qp);
  return 0;
}

int ibv_destroy_qp(ibv_qp* base) {
  const Lock lock(fabric().mutex);
  auto* qp = static_cast<Qp*>(base);
  auto* cq = static_cast<Cq*>(qp->send_cq);
  cq->reserved -= static_cast<int>(qp->cap.max_send_wr + qp->cap.max_recv_wr);
  fabric().queue_pairs.erase(qp->qp_num);
  fabric().changed.notify_all();
  return destroy(qp, {qp->pd, cq});
}

}  // extern "C"
}  // namespace fake_verbs
