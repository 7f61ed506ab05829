#include "formats/form.h"

#include <ctype.h>
#include <stdlib.h>

static bool matches(const char *pattern, const char *name, long *shared)
{
    long own = *shared;
    for (; *pattern; pattern++) {
        if (*pattern != '#' && *pattern != '=') {
            if (*name++ != *pattern)
                return false;
            continue;
        }
        if (!isdigit((unsigned char)*name))
            return false;
        char *end;
        long number = strtol(name, &end, 10);
        own = *pattern == '=' ? number : own;
        name = end;
    }
    if (*name || (*shared >= 0 && own != *shared))
        return false;
    *shared = own;
    return true;
}

bool rt_form_has_name(const char *const *patterns, const char *name, long *shared)
{
    while (*patterns && !matches(*patterns, name, shared))
        patterns++;
    return *patterns != NULL;
}
