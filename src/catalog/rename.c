/* The rename rule. */
#include "catalog/rules.h"

#include "catalog/pattern.h"

#include <string.h>

typedef struct renaming {
    rt_pattern *pattern;
    const char *replacement;
    rt_text name;
    RT_LIST(rt_key) keys;
    bool matched_any;
} renaming;

/* The leading keys that the new name still starts with keep their nesting; the rest is one key. */
static rt_status keep_leading_keys(renaming *rename, rt_label *label, rt_error *err)
{
    const char *rest = label->name;
    rename->keys.count = 0;
    for (size_t i = 0; i + 1 < label->key_count; i++) {
        size_t length = strlen(label->keys[i].text);
        if (strncmp(rest, label->keys[i].text, length) != 0 || rest[length] != '.' ||
            label->keys[i + 1].kind == RT_KEY_LIST || label->keys[i + 1].kind == RT_KEY_TUPLE)
            break;
        RT_TRY(rt_list_push(&rename->keys, label->keys[i], err));
        rest += length + 1;
    }
    if (rename->keys.count)
        RT_TRY(rt_list_push(&rename->keys, ((rt_key){RT_KEY_TEXT, rest}), err));
    label->keys = rename->keys.items;
    label->key_count = rename->keys.count;
    return RT_OK;
}

static rt_status apply_renaming(void *context, rt_label *label, rt_error *err)
{
    renaming *rename = context;
    bool matched;
    RT_TRY(rt_pattern_replace(rename->pattern, label->name, rename->replacement, &rename->name,
                              &matched, err));
    rename->matched_any |= matched;
    if (strcmp(rename->name.bytes, label->name) == 0)
        return RT_OK;
    if (!rename->name.size)
        return rt_fail(err, RT_ERR_ARG, "'%s' would be left with no name", label->name);
    label->name = rename->name.bytes;
    return keep_leading_keys(rename, label, err);
}

static rt_status matches_nothing(const rt_catalog *in, const char *regex, size_t length,
                                 rt_error *err)
{
    char plain[128] = "";
    for (size_t i = 0, used = 0; i < length && used + 1 < sizeof plain; i++) {
        if (!strchr("\\^$()", regex[i]))
            plain[used++] = regex[i];
    }
    rt_error_set(err, RT_ERR_ARG, "matches no tensor of %s", in->origin.path);
    rt_catalog_suggest(in, plain, err);
    return RT_ERR_ARG;
}

rt_status rt_rule_rename(const rt_catalog *in, const char *rule, rt_catalog *out, rt_error *err)
{
    const char *arrow = strstr(rule, "=>");
    if (!arrow)
        return rt_fail(err, RT_ERR_ARG, "--rename '%s' needs the form 'REGEX=>TEXT', in quotes",
                       rule);

    renaming rename = {.replacement = arrow + 2};
    size_t regex_length = (size_t)(arrow - rule);
    rt_status status = rt_pattern_new(rule, regex_length, &rename.pattern, err);
    if (status == RT_OK)
        status = rt_rule_relabel(in, apply_renaming, &rename, out, err);
    if (status == RT_OK && !rename.matched_any)
        status = matches_nothing(in, rule, regex_length, err);
    if (status != RT_OK)
        rt_error_prefix(err, "--rename '%s': ", rule);
    rt_pattern_free(rename.pattern);
    rt_text_free(&rename.name);
    free(rename.keys.items);
    return status;
}
