#include "catalog/expansion.h"

#include "base/limit.h"
#include "base/numbers.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* What each part counts as, for the memory that describes it. */
#define BYTES_PER_PART 64

static double stored_size(const rt_origin *origin)
{
    double stored = 0;
    for (size_t i = 0; i < rt_fileset_count(origin->files); i++)
        stored += (double)rt_file_size(rt_fileset_at(origin->files, i));
    return stored;
}

static double counted_size(const rt_origin *origin)
{
    double stored = stored_size(origin);
    return stored > 0 ? fmax(stored, RT_LEAST_COUNTED_SIZE) : INFINITY;
}

static uint64_t max_expansion(const rt_origin *origin)
{
    return origin->opts.max_expansion ? origin->opts.max_expansion : RT_DEFAULT_EXPANSION;
}

static double most_bytes(const rt_origin *origin)
{
    return counted_size(origin) * (double)max_expansion(origin);
}

rt_status rt_catalog_check_growth(const rt_catalog *catalog, double bytes, const char *cause,
                                  rt_error *err)
{
    const rt_origin *origin = &catalog->origin;
    if (bytes <= most_bytes(origin))
        return RT_OK;
    return rt_fail(err, RT_ERR_LIMIT,
                   "%s: %.0f stored bytes expand to %.0f, above the limit of %" PRIu64
                   " times; %s; if that is intended, pass --max-expansion %.0f",
                   origin->path, stored_size(origin), bytes, max_expansion(origin), cause,
                   bytes / counted_size(origin) + 1);
}

double rt_catalog_most_parts(const rt_catalog *catalog)
{
    return fmin((double)rt_limit(RT_LIMIT_PARTS), most_bytes(&catalog->origin) / BYTES_PER_PART);
}

rt_status rt_catalog_check_parts(const rt_catalog *catalog, double count, rt_error *err)
{
    char cause[96];
    snprintf(cause, sizeof cause, "its tensors would be cut into %.0f parts", count);
    if (count > (double)rt_limit(RT_LIMIT_PARTS))
        return rt_fail_limit(err, RT_LIMIT_PARTS, "%s: %s", catalog->origin.path, cause);
    return rt_catalog_check_growth(catalog, count * BYTES_PER_PART, cause, err);
}
