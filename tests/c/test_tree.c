/* Trees, judged by their text in Python's notation. */
#include "support/faults.h"

#include "base/text.h"
#include "retensor/tree.h"

#include <string.h>

/* A leaf that counts the trees that hold it. */
typedef struct number {
    int value, holders;
} number;

static number numbers[100];

static void hold(void *value)
{
    ((number *)value)->holders++;
}

static void let_go(void *value)
{
    ((number *)value)->holders--;
}

static const rt_leaf_type number_type = {"int", hold, let_go};
static const rt_leaf_type text_type = {"str"};

static rt_leaf leaf_of(int value)
{
    numbers[value].value = value;
    return (rt_leaf){&number_type, &numbers[value]};
}

static int value_of(const rt_tree *node)
{
    return ((const number *)rt_tree_describe(node)->leaf.value)->value;
}

static int nothing_is_held(void **state)
{
    (void)state;
    for (size_t i = 0; i < RT_COUNT_OF(numbers); i++)
        assert_int_equal(numbers[i].holders, 0);
    return 0;
}

/* The notation: digits, N for None, _ for a hole, s for a string, [list], (tuple), {k:dict} and
 * <k:Point>, with one-character keys and a comma after each child. */
static const char opens[] = "[(<{", closes[] = "])>}";

static rt_tree *parse_at(const char **text)
{
    rt_tree *node;
    char first = *(*text)++;
    const char *open = strchr(opens, first);
    if (first == 'N' || first == '_')
        require_ok(rt_tree_new(first == 'N' ? RT_TREE_NONE : RT_TREE_HOLE, NULL, &node, NULL));
    else if (first == 's')
        require_ok(rt_tree_new_leaf((rt_leaf){&text_type, "s"}, &node, NULL));
    else if (!open)
        require_ok(rt_tree_new_leaf(leaf_of(first - '0'), &node, NULL));
    else
        require_ok(rt_tree_new((rt_tree_kind)(RT_TREE_LIST + (open - opens)),
                               first == '<' ? "Point" : NULL, &node, NULL));
    while (open && **text != closes[open - opens]) {
        char key[2] = {**text};
        bool has_key = (*text)[1] == ':';
        *text += has_key ? 2 : 0;
        rt_tree *child = parse_at(text);
        if (has_key && key[0] <= '9')
            require_ok(rt_tree_add_numbered(node, key[0] - '0', child, &test_error));
        else
            require_ok(rt_tree_add(node, has_key ? key : NULL, child, &test_error));
        *text += **text == ',';
    }
    *text += open != NULL;
    return node;
}

static rt_tree *parse(const char *text)
{
    return parse_at(&text);
}

static void show(const rt_tree *node, rt_text *text)
{
    const rt_tree_info *info = rt_tree_describe(node);
    if (info->kind == RT_TREE_LEAF) {
        rt_text_format(text, "%d", value_of(node));
    } else if (info->kind < RT_TREE_LIST) {
        rt_text_put(text, info->kind == RT_TREE_NONE ? "N" : "_");
    } else {
        rt_text_add(text, &opens[info->kind - RT_TREE_LIST], 1);
        for (size_t i = 0; i < info->child_count; i++) {
            rt_text_put(text, i ? "," : "");
            if (info->kind >= RT_TREE_NAMED_TUPLE)
                rt_text_format(text, "%s:", rt_tree_describe(rt_tree_child(node, i))->key);
            show(rt_tree_child(node, i), text);
        }
        rt_text_add(text, &closes[info->kind - RT_TREE_LIST], 1);
    }
}

static void expect_and_free(rt_tree *tree, const char *expected)
{
    rt_text text = {0};
    show(tree, &text);
    assert_string_equal(text.bytes, expected);
    rt_text_free(&text);
    rt_tree_free(tree);
}

static void flatten_leaves_holes_and_appends_extras(void **state)
{
    (void)state;
    rt_tree *tree = parse("(1,(2,N),{z:3,a:[]},<x:1,y:4>)"), *structure;
    rt_leaf extra = leaf_of(9), leaves[6];
    require_error(rt_tree_flatten(tree, &extra, 1, leaves, 5, &structure, &test_error), RT_ERR_ARG,
                  "5 leaves and 1 extra ones do not fit in 5");
    require_ok(rt_tree_flatten(tree, &extra, 1, leaves, 6, &structure, &test_error));
    const int expected[] = {1, 2, 3, 1, 4, 9};
    for (size_t i = 0; i < RT_COUNT_OF(expected); i++)
        assert_ptr_equal(leaves[i].value, &numbers[expected[i]]);
    assert_int_equal(numbers[1].holders, 2);
    assert_string_equal(rt_tree_describe(rt_tree_child(structure, 3))->type_name, "Point");
    require_error(rt_tree_flatten(structure, NULL, 0, leaves, 6, NULL, &test_error), RT_ERR_ARG,
                  "at '0': a hole");
    expect_and_free(structure, "(_,(_,N),{z:_,a:[]},<x:_,y:_>)");
    rt_tree_free(tree);
}

static void unflatten_inverts_what_pytorch_cannot(void **state)
{
    (void)state;
    const struct {
        const char *structure, *result;
        size_t used;
    } cases[] = {{"(7,N,[7,7])", "(1,N,[2,3])", 3},
                 {"{b:_,a:_}", "{b:1,a:2}", 2},
                 {"<x:_,y:_>", "<x:1,y:2>", 2},
                 {"N", "N", 0},
                 {"_", "1", 1}};
    const rt_leaf leaves[] = {leaf_of(1), leaf_of(2), leaf_of(3), leaf_of(4)};
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++) {
        rt_tree *structure = parse(cases[i].structure), *out;
        size_t used;
        require_error(rt_tree_unflatten(structure, leaves, 4, NULL, &out, &test_error), RT_ERR_ARG,
                      "leaves, not 4");
        require_ok(rt_tree_unflatten(structure, leaves, 4, &used, &out, &test_error));
        assert_int_equal(used, cases[i].used);
        expect_and_free(out, cases[i].result);
        if (used)
            require_error(rt_tree_unflatten(structure, leaves, used - 1, &used, &out, &test_error),
                          RT_ERR_ARG, "the structure takes");
        rt_tree_free(structure);
    }
}

static void leaves_come_with_paths(void **state)
{
    (void)state;
    rt_tree *tree = parse("{m:[[],1,N,{7:2}],e:(),p:<x:3>}");
    const char *const paths[] = {"m.1", "m.3.7", "p.x"};
    char path[16];
    int seen = 0;
    for (rt_tree *node = NULL; (node = rt_tree_next_leaf(tree, node)); seen++) {
        require(seen < 3);
        assert_int_equal(rt_tree_path(tree, node, path, sizeof path), strlen(paths[seen]));
        assert_string_equal(path, paths[seen]);
        assert_int_equal(value_of(node), seen + 1);
        assert_ptr_equal(rt_tree_find(tree, path), node);
    }
    assert_int_equal(seen, 3);

    rt_tree *inner = rt_tree_find(tree, "m"), *last = rt_tree_find(tree, "m.3.7");
    assert_null(rt_tree_next_leaf(inner, last));
    assert_int_equal(rt_tree_path(inner, last, path, 3), 3);
    assert_string_equal(path, "3.");
    assert_int_equal(rt_tree_path(tree, last, NULL, 0), 5);
    assert_ptr_equal(rt_tree_find(tree, ""), tree);
    assert_null(rt_tree_find(tree, "m.30"));
    require_ok(rt_tree_add_leaf(tree, "m.3.w", leaf_of(8), &test_error));
    assert_int_equal(value_of(rt_tree_find(tree, "m.3.w")), 8);
    assert_int_equal(rt_tree_describe(tree)->leaf_count, 4);
    rt_tree_free(tree);
}

static void structures_compare_and_hash(void **state)
{
    (void)state;
    const char *const distinct[] = {"1",     "N",         "[]",        "()",      "{}",
                                    "[1]",   "[N]",       "[[1],1]",   "[[1,1]]", "{a:1}",
                                    "<a:1>", "{a:1,b:1}", "{b:1,a:1}", "{0:1}",   "(1)"};
    for (size_t i = 0; i < RT_COUNT_OF(distinct); i++) {
        for (size_t j = 0; j < RT_COUNT_OF(distinct); j++) {
            rt_tree *a = parse(distinct[i]), *filled = parse(distinct[j]), *b;
            rt_leaf leaves[2];
            require_ok(rt_tree_flatten(filled, NULL, 0, leaves, 2, &b, &test_error));
            assert_int_equal(rt_tree_same_structure(a, b), i == j);
            assert_int_equal(rt_tree_structure_hash(a) == rt_tree_structure_hash(b), i == j);
            rt_tree_free(a), rt_tree_free(filled), rt_tree_free(b);
        }
    }
    rt_tree *numbered = parse("{0:1}"), *named = parse("{}");
    require_ok(rt_tree_add_leaf(named, "0", leaf_of(1), &test_error));
    assert_false(rt_tree_same_structure(numbered, named));
    assert_int_not_equal(rt_tree_structure_hash(numbered), rt_tree_structure_hash(named));
    rt_tree_free(numbered), rt_tree_free(named);
}

static rt_status as_digits(void *calls, const rt_tree *const *nodes, rt_tree **out, rt_error *err)
{
    ++*(int *)calls;
    if (value_of(nodes[1]) == 0)
        return RT_ERR_OVERFLOW;
    return rt_tree_new_leaf(leaf_of(10 * value_of(nodes[0]) + value_of(nodes[1])), out, err);
}

static void map_pairs_leaves_or_says_where_trees_differ(void **state)
{
    (void)state;
    const struct {
        const char *second;
        rt_status status;
        int calls;
        const char *text;
    } cases[] = {
        {"{a:[4,N,5],b:6}", RT_OK, 3, "{a:[14,N,25],b:36}"},
        {"{a:[4,N,0],b:6}", RT_ERR_OVERFLOW, 2, "at 'a.2': the callback failed"},
        {"{a:(4,N,5),b:6}", RT_ERR_ARG, 0, "at 'a': one tree has type list and another tuple"},
        {"{a:[4,4,5],b:6}", RT_ERR_ARG, 0, "at 'a.1': one tree has type None and another int"},
        {"{a:[4,N],b:6}", RT_ERR_ARG, 0, "at 'a': one tree has 3 children and another 2"},
        {"{a:[4,N,5],c:6}", RT_ERR_ARG, 0, "at the root: one tree has the key 'b' where"},
    };
    for (size_t i = 0; i < RT_COUNT_OF(cases); i++) {
        rt_tree *a = parse("{a:[1,N,2],b:3}"), *b = parse(cases[i].second), *out;
        int calls = 0;
        rt_status status =
            rt_tree_map((const rt_tree *[]){a, b}, 2, as_digits, &calls, &out, &test_error);
        if (cases[i].status == RT_OK)
            expect_and_free(out, cases[i].text);
        else
            require_error(status, cases[i].status, cases[i].text);
        assert_int_equal(calls, cases[i].calls);
        rt_tree_free(a), rt_tree_free(b);
    }
}

static bool has_type(void *name, const rt_tree *node)
{
    return strcmp(rt_tree_describe(node)->type_name, name) == 0;
}

static rt_status count_leaves(void *name, const rt_tree *const *nodes, rt_tree **out, rt_error *err)
{
    (void)name;
    return rt_tree_new_leaf(leaf_of((int)rt_tree_describe(nodes[0])->leaf_count), out, err);
}

static rt_status map_type(const char *text, char *type, const char *accepted, rt_tree **out)
{
    rt_tree *tree = parse(text);
    rt_status status =
        rt_tree_nested_map(tree, has_type, accepted, count_leaves, type, out, &test_error);
    rt_tree_free(tree);
    return status;
}

static void nested_map_tests_the_condition_first(void **state)
{
    (void)state;
    rt_tree *out;
    require_ok(map_type("[5,N,(),{z:<x:5>,a:6}]", "int", NULL, &out));
    expect_and_free(out, "[1,N,(),{z:<x:1>,a:1}]");
    require_ok(map_type("[(5,(6,s)),N]", "tuple", NULL, &out));
    expect_and_free(out, "[3,N]");
    require_ok(map_type("[N]", "None", NULL, &out));
    expect_and_free(out, "[0]");

    require_error(map_type("[5,{k:s}]", "int", "integers", &out), RT_ERR_ARG,
                  "at '1.k': cannot process an object of type str; accepted types: integers, or");
    assert_null(out);
    require_error(map_type("s", "int", NULL, &out), RT_ERR_ARG, "type str");
    assert_string_equal(test_error.message, "at the root: cannot process an object of type str");
}

static void bad_joints_change_nothing(void **state)
{
    (void)state;
    rt_tree *tree = parse("{a:[[1]],0:N}"), *spare = parse("2"), *out;
    rt_tree *list = rt_tree_find(tree, "a"), *inner = rt_tree_find(tree, "a.0");
    require_error(rt_tree_add(tree, "me", tree, &test_error), RT_ERR_ARG, "cycle");
    require_error(rt_tree_add(inner, NULL, tree, &test_error), RT_ERR_ARG, "cycle");
    require_error(rt_tree_add(inner, NULL, list, &test_error), RT_ERR_ARG, "cycle");
    require_error(rt_tree_add(tree, "b", inner, &test_error), RT_ERR_ARG, "already the child");
    require_error(rt_tree_add(tree, "a", spare, &test_error), RT_ERR_ARG, "has the key 'a'");
    require_error(rt_tree_add(tree, "0", spare, &test_error), RT_ERR_ARG, "has the key '0'");
    require_error(rt_tree_add(tree, NULL, spare, &test_error), RT_ERR_ARG, "takes a key");
    require_error(rt_tree_add(list, "k", spare, &test_error), RT_ERR_ARG, "takes no key");
    require_error(rt_tree_add_numbered(list, 1, spare, &test_error), RT_ERR_ARG, "only a dict");
    require_error(rt_tree_add_leaf(spare, NULL, leaf_of(3), &test_error), RT_ERR_ARG, "children");
    require_error(rt_tree_add_leaf(list, NULL, (rt_leaf){0}, &test_error), RT_ERR_ARG, "a type");
    require_error(rt_tree_new(RT_TREE_NAMED_TUPLE, NULL, &out, &test_error), RT_ERR_ARG, "name");
    require_error(rt_tree_new(RT_TREE_LEAF, NULL, &out, &test_error), RT_ERR_ARG, "kind 1");
    rt_tree_free(list);
    rt_tree_free(spare);
    expect_and_free(tree, "{a:[[1]],0:N}");
}

static rt_status nest(void *context, const rt_tree *const *nodes, rt_tree **out, rt_error *err)
{
    (void)context, (void)nodes, (void)err;
    *out = parse("[1]");
    return RT_OK;
}

static void depth_is_bounded_from_both_ends(void **state)
{
    (void)state;
    rt_tree *tree = parse("[]"), *tip = tree, *above = parse("[]"), *out;
    for (int depth = 2; depth < RT_TREE_MAX_DEPTH; depth++)
        require_ok(rt_tree_add_new(tip, NULL, RT_TREE_LIST, &tip, &test_error));
    require_ok(rt_tree_add_leaf(tip, NULL, leaf_of(1), &test_error));
    require_ok(rt_tree_add_new(tip, NULL, RT_TREE_LIST, &tip, &test_error));
    require_error(rt_tree_add_leaf(tip, NULL, leaf_of(1), &test_error), RT_ERR_LIMIT, "257");
    require_error(rt_tree_add(above, NULL, tree, &test_error), RT_ERR_LIMIT, "257");
    const rt_tree *trees[] = {tree};
    require_error(rt_tree_map(trees, 1, nest, NULL, &out, &test_error), RT_ERR_LIMIT, "257");
    require_ok(rt_tree_map(trees, 1, count_leaves, NULL, &out, &test_error));
    assert_true(rt_tree_same_structure(tree, out));
    rt_tree_free(tree), rt_tree_free(above), rt_tree_free(out);
}

static void failed_allocations_change_nothing(void **state)
{
    (void)state;
    rt_tree *tree = parse("{a:[1,N],b:{}}"), *inner = rt_tree_find(tree, "b"), *structure, *out;
    for_each_failed_allocation (rt_tree_add_leaf(inner, "c", leaf_of(2), &test_error))
        require(rt_tree_describe(tree)->leaf_count == 1 && !rt_tree_find(tree, "b.c"));
    rt_leaf leaves[2];
    for_each_failed_allocation (rt_tree_flatten(tree, NULL, 0, leaves, 2, &structure, &test_error))
        assert_null(structure);
    for_each_failed_allocation (rt_tree_unflatten(structure, leaves, 2, NULL, &out, &test_error))
        assert_null(out);
    rt_tree_free(structure);
    const rt_tree *both[] = {tree, out};
    rt_tree *mapped;
    int calls = 0;
    for_each_failed_allocation (rt_tree_map(both, 2, as_digits, &calls, &mapped, &test_error))
        assert_null(mapped);
    expect_and_free(mapped, "{a:[11,N],b:{c:22}}");
    rt_tree_free(tree), rt_tree_free(out);
}

static void a_leaf_type_of_a_later_release_is_refused(void **state)
{
    static const rt_leaf_type later = {"later", .reserved[3] = 1};
    rt_tree *leaf;
    require_error(rt_tree_new_leaf((rt_leaf){&later, state}, &leaf, &test_error), RT_ERR_ARG,
                  "newer retensor");
}

#define TREE_TEST(name) cmocka_unit_test_teardown(name, nothing_is_held)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TREE_TEST(flatten_leaves_holes_and_appends_extras),
        TREE_TEST(unflatten_inverts_what_pytorch_cannot),
        TREE_TEST(leaves_come_with_paths),
        TREE_TEST(structures_compare_and_hash),
        TREE_TEST(map_pairs_leaves_or_says_where_trees_differ),
        TREE_TEST(nested_map_tests_the_condition_first),
        TREE_TEST(bad_joints_change_nothing),
        TREE_TEST(a_leaf_type_of_a_later_release_is_refused),
        TREE_TEST(failed_allocations_change_nothing),
        TREE_TEST(depth_is_bounded_from_both_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
