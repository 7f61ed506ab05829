/* Notes on what a reader passes over: another model in the folder, or an option. */
#ifndef RT_FORMATS_UNUSED_H
#define RT_FORMATS_UNUSED_H

#include "base/folder.h"
#include "catalog/catalog.h"

/* Notes a finished model that lies in `folder` beside `taken`, which is what is read instead. */
rt_status rt_note_other_model(const rt_listing *folder, const char *taken, rt_catalog *catalog,
                              rt_error *err);

/* Notes that the options' layout, if there is one, has nothing to add. */
rt_status rt_note_unused_layout(rt_catalog *catalog, rt_error *err);

#endif
