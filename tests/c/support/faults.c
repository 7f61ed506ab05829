#include "support/faults.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>

static atomic_uint_fast64_t allocations;
static atomic_uint_fast64_t doomed = UINT64_MAX;
static atomic_bool stays_exhausted;
static atomic_bool sparing;

uint64_t allocation_count(void)
{
    return allocations;
}

void fail_allocation(uint64_t index)
{
    stays_exhausted = false;
    doomed = allocations + index;
}

void fail_allocations_from(uint64_t index)
{
    stays_exhausted = true;
    doomed = allocations + index;
}

bool allocation_failed(void)
{
    return atomic_exchange(&doomed, UINT64_MAX) < allocations;
}

void spare_allocations(bool spare)
{
    sparing = spare;
}

bool sweep_goes_on(rt_status status, uint64_t index, const char *file, int line)
{
    if (allocation_failed()) {
        check_error(status, RT_ERR_NOMEM, "out of memory", file, line);
        return true;
    }
    if (status != RT_OK || !index)
        fail_at(status != RT_OK ? test_error.message : "the call allocates nothing", file, line);
    return false;
}

static bool granted(void)
{
    return sparing || allocations++ != doomed;
}

/* The linker's --wrap option sends calls here, and gives the originals these reserved names. */
/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */
__typeof__(malloc) __real_malloc, __wrap_malloc;
__typeof__(calloc) __real_calloc, __wrap_calloc;
__typeof__(realloc) __real_realloc, __wrap_realloc;
__typeof__(posix_memalign) __real_posix_memalign, __wrap_posix_memalign;
__typeof__(vasprintf) __real_vasprintf, __wrap_vasprintf;

void *__wrap_malloc(size_t size)
{
    return granted() ? __real_malloc(size) : NULL;
}

void *__wrap_calloc(size_t count, size_t size)
{
    return granted() ? __real_calloc(count, size) : NULL;
}

void *__wrap_realloc(void *items, size_t size)
{
    return granted() ? __real_realloc(items, size) : NULL;
}

int __wrap_posix_memalign(void **out, size_t alignment, size_t size)
{
    return granted() ? __real_posix_memalign(out, alignment, size) : ENOMEM;
}

int __wrap_vasprintf(char **out, const char *format, va_list args)
{
    return granted() ? __real_vasprintf(out, format, args) : -1;
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */
