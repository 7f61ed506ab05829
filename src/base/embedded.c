#include "base/embedded.h"

#include <string.h>

const rt_embedded *rt_embedded_find(const char *folder, const char *name)
{
    for (const rt_embedded *file = rt_embedded_files; file->name; file++) {
        if (strcmp(file->folder, folder) == 0 && strcmp(file->name, name) == 0)
            return file;
    }
    return NULL;
}

void rt_embedded_list(const char *folder, rt_error *err)
{
    const char *separator = "";
    for (const rt_embedded *file = rt_embedded_files; file->name; file++) {
        if (strcmp(file->folder, folder) == 0) {
            rt_error_append(err, "%s%s", separator, file->name);
            separator = ", ";
        }
    }
}
