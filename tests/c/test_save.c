#include "support/faults.h"
#include "support/modules.h"

#include "base/numbers.h"
#include "params/state.h"

#include <string.h>
#include <unistd.h>

static rt_status save(const rt_tree *tree, const char *path, rt_dtype dtype, rt_report **report)
{
    rt_convert_opts opts = {sizeof opts, RT_CONVERT_NO_SYNC, .dtype = dtype};
    return rt_tree_save(tree, path, &opts, report, &test_error);
}

static void the_file_holds_row_major_values_under_paths(void **state)
{
    (void)state;
    sealed_device device;
    sealed_open(&device);
    rt_tree *tree = new_dict(), *layers = add_container(tree, "layers", RT_TREE_LIST);
    rt_tensor *turned =
        give(layers, NULL, counting_tensor(RT_F32, SHAPE(2, 2), DIMS(1, 2), device.handle, 1));
    require_ok(rt_tree_add_leaf(tree, "cache", rt_transient_leaf(turned), NULL));
    require_ok(rt_tree_add_leaf(tree, "setting", plain_leaf, NULL));
    const char *path = scratch_path("saved.safetensors");
    rt_report *report;
    for_each_failed_allocation (save(tree, path, RT_BF16, &report))
        require(!report && access(path, F_OK) != 0);

    const rt_report_info *info = rt_report_describe(report);
    require(info->tensor_count == 1 && strstr(info->notes[0], "left out: setting"));
    char *bytes;
    size_t size;
    require_ok(rt_read_whole_file(path, RT_MIB, &bytes, &size, &test_error));
    require(strstr(bytes + 8, "\"layers.0\":{\"dtype\":\"BF16\",\"shape\":[2,2]"));
    const uint16_t one_to_four[] = {0x3F80, 0x4000, 0x4040, 0x4080};
    assert_int_equal(size, 8 + rt_load_le(bytes, 8) + sizeof one_to_four);
    assert_memory_equal(bytes + size - sizeof one_to_four, one_to_four, sizeof one_to_four);
    free(bytes);
    rt_report_free(report);
    require_error(save(tree, path, RT_BF16, NULL), RT_ERR_EXISTS, "saved.safetensors");
    rt_tree_free(tree);
    sealed_close(&device);
}

static void writers_are_given_typed_keys_ties_and_nones(void **state)
{
    (void)state;
    rt_tree *tree = small_module(), *list = add_container(tree, "list", RT_TREE_LIST), *leaf;
    rt_tree *dict = add_container(add_container(list, NULL, RT_TREE_TUPLE), NULL, RT_TREE_DICT);
    rt_tensor *weight = rt_tree_tensor(tree, "fc.weight");
    require_ok(rt_tree_new_leaf(rt_tensor_leaf(weight), &leaf, &test_error));
    require_ok(rt_tree_add_numbered(dict, -7, leaf, &test_error));
    give(tree, "an.alias", alias_of(weight));
    rt_state taken = {0};
    require_ok(rt_state_take(&taken, tree, &test_error));

    const rt_catalog *catalog = taken.catalog;
    const rt_entry *deep = rt_catalog_find(catalog, "list.0.0.-7");
    const rt_entry *alias = rt_catalog_find(catalog, "an.alias");
    const rt_key_kind kinds[] = {RT_KEY_TEXT, RT_KEY_LIST, RT_KEY_TUPLE, RT_KEY_INTEGER};
    require(deep && deep->label.key_count == 4 && alias && alias->label.key_count == 0);
    for (size_t i = 0; i < RT_COUNT_OF(kinds); i++)
        assert_int_equal(deep->label.keys[i].kind, kinds[i]);
    require(deep->tie && deep->tie == alias->tie && deep->tie == catalog->entries.items[0]->tie);
    assert_int_equal(rt_catalog_find(catalog, "steps")->tie, 0);
    require(catalog->values.count == 1 && catalog->values.items[0].position == 1);
    assert_string_equal(catalog->values.items[0].label.name, "fc.bias");
    rt_state_free(&taken);
    rt_tree_free(tree);
}

static void unfit_trees_write_nothing(void **state)
{
    (void)state;
    const char *path = scratch_path("unfit.safetensors");
    rt_tree *tree = small_module();
    require_error(save(rt_tree_find(tree, "steps"), path, 0, NULL), RT_ERR_ARG, "a lone leaf");
    rt_module_opts to_meta = {sizeof to_meta, .device = rt_device_meta()};
    require_ok(rt_module_convert(rt_tree_find(tree, "steps"), &to_meta, &test_error));
    require_error(save(tree, path, 0, NULL), RT_ERR_ARG, "'steps' is on meta");
    give(tree, "fc.weight", COUNTING(RT_F32, 0, 1));
    require_error(save(tree, path, 0, NULL), RT_ERR_ARG, "named 'fc.weight'");
    require(access(path, F_OK) != 0);
    rt_tree_free(tree);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_file_holds_row_major_values_under_paths),
        cmocka_unit_test(writers_are_given_typed_keys_ties_and_nones),
        cmocka_unit_test(unfit_trees_write_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
