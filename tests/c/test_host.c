/* retensor in a program that has its own use for Jansson's allocator. The tests run in order. */
#include "support/check.h"

#include "retensor/retensor.h"

#include <dlfcn.h>
#include <jansson.h>
#include <string.h>

/* The name is long enough for Jansson's token buffer to grow several times. */
static const char layout_text[] =
    "{\"mesh\": {\"an axis with a name of sixty-three letters, before its last quote\": 2}}";

static long calls, live_blocks, failing_call = -1;

static void *host_malloc(size_t size)
{
    if (calls++ == failing_call)
        return NULL;
    live_blocks++;
    return malloc(size);
}

static void host_free(void *block)
{
    live_blocks--;
    free(block);
}

static rt_status parse_failing_at(long call)
{
    rt_layout *layout;
    failing_call = call < 0 ? -1 : calls + call;
    rt_status status = rt_layout_parse(layout_text, strlen(layout_text), &layout, &test_error);
    rt_layout_free(layout);
    failing_call = -1;
    return status;
}

static void loading_leaves_the_allocator_alone(void **state)
{
    (void)state;
    json_free_t installed;
    json_get_alloc_funcs(NULL, &installed);
    require(installed == free);
}

static void an_earlier_allocator_is_used_and_guarded(void **state)
{
    (void)state;
    json_set_alloc_funcs(host_malloc, host_free);
    json_t *own = json_string("the host's");
    long before = calls;
    require_ok(parse_failing_at(-1));
    long needed = calls - before;
    require(needed > 0);
    for (long call = 0; call < needed; call++)
        require_error(parse_failing_at(call), RT_ERR_NOMEM, "out of memory");
    json_decref(own);
    assert_int_equal(live_blocks, 0);
}

static json_malloc_t wrapped_malloc;
static int unfinished_calls;

static void *wrapping_malloc(size_t size)
{
    unfinished_calls++;
    void *block = wrapped_malloc(size);
    unfinished_calls--;
    return block;
}

static void a_later_allocator_is_never_jumped_over(void **state)
{
    (void)state;
    json_free_t wrapped_free;
    json_get_alloc_funcs(&wrapped_malloc, &wrapped_free);
    json_set_alloc_funcs(wrapping_malloc, wrapped_free);
    require_ok(parse_failing_at(-1));
    require(parse_failing_at(0) != RT_OK);
    assert_int_equal(unfinished_calls, 0);
    assert_int_equal(live_blocks, 0);
}

/* Jansson may still call into it. */
static void the_library_outlives_dlclose(void **state)
{
    (void)state;
    void *library = dlopen(LIBRARY, RTLD_NOW);
    require(library && dlclose(library) == 0);
    assert_non_null(dlopen(LIBRARY, RTLD_NOW | RTLD_NOLOAD));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loading_leaves_the_allocator_alone),
        cmocka_unit_test(an_earlier_allocator_is_used_and_guarded),
        cmocka_unit_test(a_later_allocator_is_never_jumped_over),
        cmocka_unit_test(the_library_outlives_dlclose),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
