/* Messages between ranks. */
#ifndef RT_CLUSTER_TRANSPORT_H
#define RT_CLUSTER_TRANSPORT_H

#include "base/error.h"
#include "retensor/transport.h"

struct rt_transport {
    rt_transport_ops ops;
    void *context;
    int rank, world_size;
    /* Once an exchange has failed, the ranks are out of step, and so every later one fails too. */
    rt_error breakdown;
    /* Room for a number from each rank, so that a collective can start with no allocation. */
    uint64_t scratch[];
};

/* The messages must be as retensor/transport.h describes them: none empty, none to this rank. */
rt_status rt_transport_exchange(rt_transport *transport, const rt_message *sends, size_t send_count,
                                const rt_message *receives, size_t receive_count, rt_error *err);

#endif
