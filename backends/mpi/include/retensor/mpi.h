/* retensor over MPI. This is a library of its own: `pkg-config retensor-mpi`. */
#ifndef RETENSOR_MPI_H
#define RETENSOR_MPI_H

#include "retensor/transport.h"

#include <mpi.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Makes a transport among the ranks of `comm`, all of which call this. It works on a duplicate of
 * `comm`, so its messages never meet yours, and its failures are returned rather than fatal.
 * Ownership: every rank frees `*out` with rt_transport_free(), before MPI_Finalize().
 * Threads: retensor has threads of its own, but calls MPI only on the thread that called it. So
 *   MPI_THREAD_FUNNELED is enough.
 * Errors: RT_ERR_ARG if MPI is not running, or `comm` is null or joins two groups; RT_ERR_IO;
 *   RT_ERR_NOMEM. */
RT_API RT_NODISCARD rt_status rt_mpi_transport_new(MPI_Comm comm, rt_transport **out,
                                                   rt_error *err);

#ifdef __cplusplus
}
#endif
#endif
