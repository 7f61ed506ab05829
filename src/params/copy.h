/* Live tensors in plans. A plan borrows each tensor's storage and each name, so keep them alive,
 * and rebind a tensor only after the run. */
#ifndef RT_PARAMS_COPY_H
#define RT_PARAMS_COPY_H

#include "engine/plan.h"
#include "tensor/tensor.h"

/* Adds a copy or a cast, or zeros if `from` is NULL. Adds nothing if `to` is on meta or coincides
 * with `from`. Refuses unequal shapes, a source on meta, a destination that cannot be written, and
 * tensors that overlap. */
rt_status rt_plan_add_tensor(rt_plan *plan, const char *name, const rt_tensor *from,
                             const rt_tensor *to, rt_error *err);

/* An entry whose one piece is all of `tensor`. It borrows the label and the storage. */
rt_status rt_entry_of_tensor(rt_arena *arena, const rt_label *label, const rt_tensor *tensor,
                             rt_entry **out, rt_error *err);

#endif
