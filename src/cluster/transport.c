#include "cluster/transport.h"

#include "base/memory.h"

rt_status rt_transport_new(const rt_transport_ops *ops, void *context, int rank, int world_size,
                           rt_transport **out, rt_error *err)
{
    if (!out)
        return rt_fail(err, RT_ERR_ARG, "rt_transport_new: `out` is NULL");
    *out = NULL;
    rt_transport_ops table;
    RT_TRY(rt_options_read(ops, 0, &table, sizeof table, err));
    if (!table.exchange)
        return rt_fail(err, RT_ERR_ARG, "a transport needs an exchange function");
    if (rank < 0 || rank >= world_size)
        return rt_fail(err, RT_ERR_ARG, "there is no rank %d among %d ranks", rank, world_size);

    size_t scratch_size = (size_t)world_size * sizeof(uint64_t);
    rt_transport *transport = rt_alloc(1, sizeof *transport + scratch_size, err);
    if (!transport)
        return RT_ERR_NOMEM;
    *transport = (rt_transport){table, context, rank, world_size};
    *out = transport;
    return RT_OK;
}

void rt_transport_free(rt_transport *transport)
{
    if (transport && transport->ops.destroy)
        transport->ops.destroy(transport->context);
    free(transport);
}

int rt_transport_rank(const rt_transport *transport)
{
    return transport ? transport->rank : 0;
}

int rt_transport_world_size(const rt_transport *transport)
{
    return transport ? transport->world_size : 1;
}

rt_status rt_transport_exchange(rt_transport *transport, const rt_message *sends, size_t send_count,
                                const rt_message *receives, size_t receive_count, rt_error *err)
{
    if (!send_count && !receive_count)
        return RT_OK;
    rt_error *breakdown = &transport->breakdown;
    if (breakdown->status == RT_OK) {
        rt_error said = rt_callback_error();
        rt_status status = transport->ops.exchange(transport->context, sends, send_count, receives,
                                                   receive_count, &said);
        said.message[sizeof said.message - 1] = '\0';
        if (rt_error_pass_on(status, &said, breakdown) != RT_OK)
            rt_error_prefix(breakdown, "rank %d lost contact with the others: ", transport->rank);
    }
    return rt_error_pass_on(breakdown->status, breakdown, err);
}
