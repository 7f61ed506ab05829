/* Copies of a model's nested inputs. */
#ifndef RT_PARAMS_INPUTS_H
#define RT_PARAMS_INPUTS_H

#include "engine/plan.h"
#include "retensor/module.h"

/* Makes the tree that rt_module_move() gives, whose new tensors `plan` is to fill. */
rt_status rt_plan_add_moved_inputs(rt_plan *plan, const rt_tree *inputs, rt_device *device,
                                   rt_tree **out, rt_error *err);

#endif
