/* DeepSpeed's ZeRO checkpoints:
 *
 *   latest                                               the TAG to read
 *   TAG/[bf16_]zero_pp_rank_R_mp_rank_00_optim_states.pt rank R's flat fp32 weights and moments
 *   TAG/mp_rank_00_model_states.pt                       names, shapes, buffers, frozen parameters
 *   TAG/zero_pp_rank_R_mp_rank_00_model_states.pt        the same in stage 3, one for each rank */
#ifndef RT_FORMATS_DEEPSPEED_DEEPSPEED_H
#define RT_FORMATS_DEEPSPEED_DEEPSPEED_H

#include "formats/format.h"

extern const rt_format rt_format_deepspeed;

#endif
