/* While the ranks run their plans, they answer a roll call each second. That gives each the whole
 * job's progress, and stops all soon after one has failed, rather than at the end of their work. */
#ifndef RT_JOBS_ROLL_CALL_H
#define RT_JOBS_ROLL_CALL_H

#include "cluster/transport.h"
#include "engine/plan.h"

typedef struct rt_roll_call rt_roll_call;

/* It lives in `arena`. `given` are the caller's own options, and may be NULL. */
rt_status rt_roll_call_new(rt_transport *transport, const rt_run_opts *given, rt_arena *arena,
                           rt_roll_call **out, rt_error *err);

/* The options to make the plan with. */
const rt_run_opts *rt_roll_call_opts(const rt_roll_call *call);

/* A collective rt_plan_run(). */
rt_status rt_roll_call_run(rt_roll_call *call, rt_plan *plan, rt_error *err);

#endif
