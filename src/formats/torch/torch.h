/* What torch.save writes, alone or in folders. */
#ifndef RT_FORMATS_TORCH_TORCH_H
#define RT_FORMATS_TORCH_TORCH_H

#include "formats/format.h"

extern const rt_format rt_format_torch;

#endif
