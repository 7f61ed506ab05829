/* A model whose pieces lie on several ranks, each of which can read only its own. */
#ifndef RT_PARAMS_REPLICAS_H
#define RT_PARAMS_REPLICAS_H

#include "catalog/catalog.h"
#include "cluster/transport.h"
#include "retensor/jobs.h"

/* Collective. Fails with RT_ERR_CORRUPT unless pieces with the same box have the same CRC-32, and
 * the plain values of `held`, this rank's part of the model, are the model's. */
rt_status rt_replicas_compare(rt_transport *transport, const rt_catalog *model,
                              const rt_catalog *held, const rt_run_opts *run, rt_error *err);

/* Drops the copies that other ranks have of the pieces of `rank`, so that a plan reads no others.
 */
rt_status rt_replicas_keep_own(rt_catalog *model, int rank, rt_error *err);

#endif
