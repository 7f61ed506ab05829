/* Rules and dequantising through the public interface. tests/python judges the values. */
#include "support/faults.h"
#include "support/modules.h"

#include "retensor/retensor.h"

#include <stdio.h>
#include <string.h>

static const char config[] =
    "{\"rows\": 4, \"torch_dtype\": \"float16\","
    " \"quantization_config\": {\"quant_method\": \"fp8\", \"weight_block_size\": [2, 2]}}";

static const char every_operation[] =
    "{\"define\": {\"half\": \"rows / 2\"}, \"rules\": ["
    " {\"drop\": \"unwanted\"}, {\"rename\": \"^e\", \"to\": \"x\"}, {\"expect\": \"x.#.w\"},"
    " {\"stack\": \"x.#.*\", \"to\": \"x.*\"}, {\"unstack\": \"x.w\", \"to\": \"y#\"},"
    " {\"join\": [\"y1\", \"y0\"], \"to\": \"z\"}, {\"transpose\": \"z\"},"
    " {\"deinterleave\": \"z\"}, {\"split\": \"z\", \"to\": [\"a\", \"b\"], \"axis\": 1,"
    " \"sizes\": [\"half\", 2]}]}";

static void write_text(const char *name, const char *text)
{
    FILE *file = fopen(scratch_path(name), "w");
    require(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void save_and_free(rt_tree *tree, const char *folder)
{
    rt_convert_opts opts = {sizeof opts, RT_CONVERT_NO_SYNC};
    require_ok(rt_tree_save(tree, scratch_path(folder), &opts, NULL, &test_error));
    rt_tree_free(tree);
}

static int write_models(void **state)
{
    (void)state;
    rt_tree *tree = new_dict();
    give(tree, "e.0.w", COUNTING(RT_F8_E4M3, 1, 2, 2));
    give(tree, "e.0.w_scale_inv", COUNTING(RT_F32, 10, 1, 1));
    give(tree, "e.1.w", COUNTING(RT_F8_E4M3, 5, 2, 2));
    give(tree, "e.1.w_scale_inv", COUNTING(RT_F32, 100, 1, 1));
    give(tree, "unwanted", COUNTING(RT_F32, 1, 2));
    save_and_free(tree, "fp8");
    write_text("fp8/config.json", config);
    write_text("rules.json", every_operation);
    return 0;
}

static void convert_despite_failures(const char *from, const char *rules, rt_dtype dtype,
                                     const char *to)
{
    rt_checkpoint *model;
    require_ok(rt_checkpoint_open(scratch_path(from), NULL, &model, &test_error));
    const char *const names[] = {scratch_path(rules), NULL}, *out = scratch_path(to);
    rt_convert_opts opts = {sizeof opts, RT_CONVERT_NO_SYNC, .dtype = dtype, .rules = names};
    for_each_failed_allocation (rt_convert(model, out, &opts, NULL, &test_error))
        require(strstr(test_error.message, "memory"));
    rt_checkpoint_close(model);
}

static rt_tree *load_as_f32(const char *folder)
{
    rt_checkpoint *model;
    rt_tree *tree;
    rt_load_opts opts = {sizeof opts, .dtype = RT_F32};
    require_ok(rt_checkpoint_open(scratch_path(folder), NULL, &model, &test_error));
    require_ok(rt_load(model, &opts, &tree, NULL, &test_error));
    rt_checkpoint_close(model);
    return tree;
}

static void require_result(const char *folder)
{
    rt_tree *tree = load_as_f32(folder);
    require_values(rt_tree_tensor(tree, "a"), 500, 700, 600, 800);
    require_values(rt_tree_tensor(tree, "b"), 10, 30, 20, 40);
    require(!rt_tree_tensor(tree, "a_scale_inv"));
    rt_tree_free(tree);
}

static void scales_follow_every_operation_and_a_load_applies_them(void **state)
{
    (void)state;
    convert_despite_failures("fp8", "rules.json", RT_DTYPE_NONE, "moved");
    require_result("moved");
}

static void a_conversion_applies_them_too(void **state)
{
    (void)state;
    convert_despite_failures("fp8", "rules.json", RT_F16, "dequantised");
    require_result("dequantised");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scales_follow_every_operation_and_a_load_applies_them),
        cmocka_unit_test(a_conversion_applies_them_too),
    };
    return cmocka_run_group_tests(tests, write_models, NULL);
}
