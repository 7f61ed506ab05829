#include "base/tally.h"

#include "base/numbers.h"

void rt_tally_add(rt_tally *tally, const char *name)
{
    if (tally->count < RT_COUNT_OF(tally->names))
        tally->names[tally->count] = name;
    tally->count++;
}

rt_status rt_tally_note(const rt_tally *tally, const char *origin, const char *remark,
                        rt_notes *notes, rt_error *err)
{
    if (!tally->count)
        return RT_OK;
    size_t shown = RT_MIN(tally->count, RT_COUNT_OF(tally->names));
    rt_text names = {0};
    for (size_t i = 0; i < shown; i++)
        rt_text_format(&names, "%s%s", i ? ", " : "", tally->names[i]);
    if (shown < tally->count)
        rt_text_format(&names, " and %zu more", tally->count - shown);
    rt_status status = rt_text_status(&names, err);
    if (status == RT_OK)
        status = rt_notes_add(notes, err, "%s: %s: %s", origin, remark, names.bytes);
    rt_text_free(&names);
    return status;
}
