/* The files beside a model's weights, such as its config and tokenizer, which travel with it. */
#ifndef RT_FORMATS_COMPANIONS_H
#define RT_FORMATS_COMPANIONS_H

#include "base/folder.h"
#include "catalog/catalog.h"

/* Takes every file at the top of the folder that is neither hidden nor weights. */
rt_status rt_companions_collect(const rt_listing *folder, rt_catalog *catalog, rt_error *err);

/* Whether the name is one that model libraries give to a config or a tokenizer. */
bool rt_is_standard_companion(const char *name);

#endif
