/* Strategies, and the MindSpore files that they describe: bad input, and failed allocations. */
#include "retensor/retensor.h"
#include "support/faults.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define MINUS_ONE "\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"

/* "0-w": [2], [0, -1], rows [1, 3]; "1-w": [2], [(-1), (0)]. */
static const char strategy[] =
    "\x08\x01"
    "\x1a\x20\x0a\x03"
    "0-w\x12\x19\x0a\x02\x08\x02\x12\x0d\x08\x00\x08" MINUS_ONE "\x1a\x04\x08\x01\x08\x03"
    "\x1a\x1c\x0a\x03"
    "1-w\x12\x15\x0a\x02\x08\x02\x12\x0b\x08" MINUS_ONE "\x12\x02\x08\x00";

/* "w": Int16 [4, 2], in two entries that divide an element; and the string "s". */
static const char checkpoint[] =
    "\x0a\x15\x0a\x01w\x12\x10\x08\x04\x08\x02\x12\x05Int16\x1a\x03"
    "abc"
    "\x0a\x1f\x0a\x01w\x12\x1a\x08\x04\x08\x02\x12\x05Int16\x1a\x0d"
    "defghijklmnop"
    "\x0a\x12\x0a\x01s\x12\x0d\x08\x00\x12\x03str\x1a\x04\xe9\x00\x00\x00";

static const char *write_file(const char *name, const char *bytes, size_t size)
{
    const char *path = scratch_path(name);
    FILE *file = fopen(path, "wb");
    require(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    return path;
}

static bool equal(rt_ints a, rt_ints b)
{
    return a.count == b.count && memcmp(a.items, b.items, a.count * sizeof *a.items) == 0;
}

static void a_protobuf_strategy_gives_its_items(void **state)
{
    (void)state;
    rt_layout *layout;
    for_each_failed_allocation (
        rt_layout_parse(strategy, sizeof strategy - 1, &layout, &test_error))
        require(!layout);
    const rt_strategy_item *first = rt_layout_strategy_item(layout, 0);
    const rt_strategy_item *second = rt_layout_strategy_item(layout, 1);
    require(rt_layout_rank_count(layout) == 4 && !rt_layout_strategy_item(layout, 2));
    require(strcmp(first->name, "w") == 0 && first->stage == 0 && second->stage == 1);
    require(equal(first->tensor_map, RT_INTS(0, -1)) && !first->tuple_sizes.count);
    require(equal(first->param_split_shape, RT_INTS(1, 3)));
    require(equal(second->tensor_map, RT_INTS(-1, 0)) && equal(second->tuple_sizes, RT_INTS(1, 1)));
    rt_layout_free(layout);
}

static void impossible_items_are_refused(void **state)
{
    (void)state;
    const rt_ints mesh = RT_INTS(2, 3), rows = RT_INTS(1, -1);
    const struct {
        rt_strategy_item item;
        const char *words;
    } cases[] = {
        {{.dev_mat = RT_INTS(2, 0)}, "1 or more"},
        {{.dev_mat = {NULL, 2}}, "is NULL"},
        {{.dev_mat = RT_INTS(4)}, "dev_mat has 4 ranks, but another tensor's has 6"},
        {{.dev_mat = mesh, .tensor_map = RT_INTS(2)}, "neither -1 nor"},
        {{.dev_mat = mesh, .tensor_map = RT_INTS(0, 0)}, "used twice"},
        {{.dev_mat = mesh, .tensor_map = rows, .tuple_sizes = RT_INTS(3)}, "does not add up"},
        {{.dev_mat = mesh, .tensor_map = rows, .param_split_shape = RT_INTS(1)}, "2 distinct"},
        {{.dev_mat = mesh, .tensor_map = rows, .param_split_shape = RT_INTS(1, -1)}, "-1 rows"},
        {{.dev_mat = mesh, .tensor_map = rows, .opt_weight_shard_size = 2}, "the 3 ranks"},
        {{.dev_mat = mesh, .tensor_map = rows, .field = -1}, "field must be"},
        {{.dev_mat = mesh, .field = 2}, "no rows"},
        {{.dev_mat = mesh, .stage = 2}, "stage 1 is missing"},
        {{.name = "a", .dev_mat = mesh}, "two layouts"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rt_strategy_item items[] = {{sizeof *items, 0, "a", mesh, rows}, cases[i].item};
        items[1].struct_size = sizeof *items;
        items[1].name = items[1].name ? items[1].name : "b";
        rt_layout *layout;
        require_error(rt_layout_from_strategy(items, 2, &layout, &test_error), RT_ERR_ARG,
                      cases[i].words);
        require(!layout);
    }
}

static void bad_json_names_its_key(void **state)
{
    (void)state;
#define RULE(keys) "{\"mesh\": {\"pp\": 2, \"tp\": 2}, \"tensors\": [{\"match\": \"w\", " keys "}]}"
    const char *const cases[][2] = {
        {"{\"parallel_layout_item\": {}}", "holds no tensor"},
        {"{\"parallel_layout_item\": {\"w\": {}}}", "tensor 'w': needs a \"dev_matrix\""},
        {RULE("\"tensor_map\": [0.5]"), "tensor_map: must be a list"},
        {RULE("\"tensor_map\": [0], \"dev_mat\": [[2]]"), "dev_mat: must be a list"},
        {RULE("\"tensor_map\": [0], \"dev_mat\": [3]"), "3 ranks, but the mesh has 4"},
        {RULE("\"tensor_map\": [0], \"split\": []"), "keep one"},
        {RULE("\"field\": 2"), "field: needs a \"tensor_map\""},
        {RULE("\"stage\": 1"), "stage: must name one axis"},
        {RULE("\"stage\": {\"pp\": 2}"), "stage.pp: must be a number from 0 to 1"},
        {RULE("\"stage\": {\"pp\": []}"), "stage.pp: must be a number from 0 to 1"},
        {RULE("\"stage\": {\"pp\": 0}, \"split\": [\"pp\"]"), "used twice"},
        {RULE("\"stage\": {\"tp\": 0}, \"dev_mat\": [2], \"tensor_map\": [0]"),
         "must be the first"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        rt_layout *layout;
        require_error(rt_layout_parse(cases[i][0], strlen(cases[i][0]), &layout, &test_error),
                      RT_ERR_FORMAT, cases[i][1]);
    }
}

static rt_status reshard(const char *from, const rt_layout *from_layout, const char *to,
                         const rt_layout *to_layout)
{
    rt_open_opts open = RT_OPEN_OPTS_INIT;
    rt_convert_opts convert = RT_CONVERT_OPTS_INIT;
    open.layout = from_layout;
    convert.layout = to_layout;
    convert.format = "mindspore";
    convert.flags = to ? RT_CONVERT_NO_SYNC : RT_CONVERT_DRY_RUN;
    rt_checkpoint *source;
    rt_status status = rt_checkpoint_open(from, &open, &source, &test_error);
    if (status == RT_OK)
        status = rt_convert(source, to ? to : "dry-run", &convert, NULL, &test_error);
    rt_checkpoint_close(source);
    return status;
}

static void entries_that_divide_an_element_are_resharded(void **state)
{
    (void)state;
    rt_layout *layout;
    require_ok(rt_layout_parse(strategy, sizeof strategy - 1, &layout, &test_error));
    const char *whole = write_file("whole.ckpt", checkpoint, sizeof checkpoint - 1);
    const char *ranks = scratch_path("ranks"), *merged = scratch_path("merged.ckpt");
    require_ok(reshard(whole, NULL, ranks, layout));
    require_ok(reshard(ranks, layout, merged, NULL));
    rt_layout_free(layout);

    char bytes[100];
    FILE *file = fopen(merged, "rb");
    require(file && fread(bytes, 1, sizeof bytes, file) == 36 + 20 + 17 && fclose(file) == 0);
    require(memcmp(bytes + 20, "abcdefghijklmnop", 16) == 0);
}

/* Changes a few bytes, and at times cuts the end off. */
static size_t mutate(uint64_t *seed, const char *original, size_t size, char *out)
{
    static const unsigned char telling[] = {0, 1, 2, 3, 0x08, 0x0a, 0x12, 0x1a, 0x7f, 0x80, 0xff};
    memcpy(out, original, size);
    for (uint64_t changes = 1 + random_below(seed, 2); changes--;)
        out[random_below(seed, size)] = (char)telling[random_below(seed, sizeof telling)];
    return random_below(seed, 8) ? size : random_below(seed, size);
}

static void damaged_files_are_read_or_refused(void **state)
{
    (void)state;
    const char *whole = write_file("intact.ckpt", checkpoint, sizeof checkpoint - 1);
    uint64_t seed = 5;
    int accepted = 0, rounds = 1000;
    for (int i = 0; i < rounds; i++) {
        char bytes[128];
        rt_layout *layout;
        size_t size = mutate(&seed, strategy, sizeof strategy - 1, bytes);
        rt_status status = rt_layout_parse(bytes, size, &layout, &test_error);
        if (status == RT_OK)
            status = reshard(whole, NULL, NULL, layout);
        rt_layout_free(layout);
        require(status != RT_ERR_NOMEM && status != RT_ERR_IO);

        size = mutate(&seed, checkpoint, sizeof checkpoint - 1, bytes);
        const char *path = write_file("damaged.ckpt", bytes, size);
        status = reshard(path, NULL, NULL, NULL);
        require(status == RT_OK || strstr(test_error.message, "damaged.ckpt"));
        require(remove(path) == 0);
        accepted += status == RT_OK;
    }
    require(accepted > 0 && accepted < rounds / 2);
}

static void a_refused_call_leaves_no_handle(void **state)
{
    rt_layout *opened = (void *)state, *parsed = (void *)state;
    require_error(rt_layout_open(NULL, &opened, &test_error), RT_ERR_ARG, "is NULL");
    require_error(rt_layout_parse(NULL, 0, &parsed, &test_error), RT_ERR_ARG, "is NULL");
    require(!opened && !parsed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refused_call_leaves_no_handle),
        cmocka_unit_test(a_protobuf_strategy_gives_its_items),
        cmocka_unit_test(impossible_items_are_refused),
        cmocka_unit_test(bad_json_names_its_key),
        cmocka_unit_test(entries_that_divide_an_element_are_resharded),
        cmocka_unit_test(damaged_files_are_read_or_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
