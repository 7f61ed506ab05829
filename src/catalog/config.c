#include "catalog/config.h"

#include "base/names.h"
#include "base/numbers.h"

#include <string.h>

#define LARGEST_CONFIG (64 * RT_MIB)

static const char json_space[] = " \t\r\n";

/* The companion count if there is none of that name. */
static size_t companion_index(const rt_origin *origin, const char *name)
{
    size_t i = 0;
    while (i < origin->companion_count && strcmp(origin->companions[i].name, name) != 0)
        i++;
    return i;
}

rt_status rt_companion_read(const rt_catalog *catalog, const char *name, rt_text *text,
                            rt_error *err)
{
    size_t index = companion_index(&catalog->origin, name);
    if (index == catalog->origin.companion_count)
        return RT_OK;
    rt_storage *content = catalog->origin.companions[index].content;
    if (content->size > LARGEST_CONFIG)
        return rt_fail(err, RT_ERR_LIMIT, "%s: larger than the limit of 64 MiB for a config",
                       rt_storage_name(content));
    char *bytes = rt_alloc(content->size, 1, err);
    if (!bytes)
        return RT_ERR_NOMEM;
    rt_status status = rt_storage_read(content, 0, bytes, content->size, err);
    if (status == RT_OK)
        status = rt_json_decode(rt_storage_name(content), bytes, content->size, text, err);
    free(bytes);
    return status;
}

rt_status rt_companion_set(rt_catalog *catalog, const char *name, const rt_text *text,
                           rt_error *err)
{
    RT_TRY(rt_text_status(text, err));
    rt_origin *origin = &catalog->origin;
    rt_arena *arena = &catalog->arena;
    char *bytes = rt_arena_text(arena, text->bytes, text->size, err);
    rt_companion added = {rt_arena_text(arena, name, strlen(name), err),
                          rt_storage_in_memory(arena, bytes, text->size, err)};
    rt_companion *list = rt_arena_alloc(arena, origin->companion_count + 1, sizeof *list, err);
    if (!bytes || !added.name || !added.content || !list)
        return RT_ERR_NOMEM;

    for (size_t i = 0; i < origin->companion_count; i++)
        list[i] = origin->companions[i];
    size_t index = companion_index(origin, name);
    list[index] = added;
    origin->companions = list;
    origin->companion_count += index == origin->companion_count;
    return RT_OK;
}

/* The length of the JSON string that starts at `quote`, both quotes included. */
static size_t string_length(const char *quote)
{
    size_t length = 1;
    while (quote[length] && quote[length] != '"')
        length += quote[length] == '\\' && quote[length + 1] ? 2 : 1;
    return length + (quote[length] == '"');
}

static size_t non_finite_length(const char *at)
{
    static const char *const words[] = {"NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < RT_COUNT_OF(words); i++) {
        if (rt_starts_with(at, words[i]))
            return strlen(words[i]);
    }
    return 0;
}

/* Python writes numbers that JSON does not have. */
static void replace_non_finite(const char *config, rt_text *out)
{
    rt_text_put(out, "");
    for (const char *at = config; *at;) {
        size_t length = non_finite_length(at);
        if (length) {
            rt_text_put(out, "null");
        } else {
            length = *at == '"' ? string_length(at) : 1 + strcspn(at + 1, "\"NI-");
            rt_text_add(out, at, length);
        }
        at += length;
    }
}

static rt_status parse_config(const char *origin, const rt_text *text, json_t **out, rt_error *err)
{
    *out = json_loadb(text->bytes, text->size, 0, NULL);
    /* The stricter parser fails too, and says why. */
    return *out ? RT_OK : rt_json_parse(origin, text->bytes, text->size, out, err);
}

rt_status rt_config_load(const rt_catalog *catalog, const char *name, json_t **out, rt_error *err)
{
    *out = NULL;
    rt_text text = {0}, standard = {0};
    rt_status status = rt_companion_read(catalog, name, &text, err);
    if (status == RT_OK && text.bytes) {
        replace_non_finite(text.bytes, &standard);
        status = rt_text_status(&standard, err);
        if (status == RT_OK)
            status = parse_config(name, &standard, out, err);
        if (status != RT_OK)
            rt_error_prefix(err, "%s: ", catalog->origin.path);
    }
    rt_text_free(&text);
    rt_text_free(&standard);
    return status;
}

static bool names_float_type(const char *quote)
{
    char name[32] = "";
    size_t length = string_length(quote);
    if (length < 2 || length >= sizeof name)
        return false;
    memcpy(name, quote + 1, length - 2);
    rt_dtype dtype;
    return rt_dtype_parse(name, &dtype, NULL) == RT_OK && rt_dtype_is_float(dtype);
}

/* If the string at `quote` is a dtype's key, returns where the type's name starts. */
static const char *dtype_value(const char *quote, size_t length)
{
    if (strncmp(quote, "\"dtype\"", length) != 0 && strncmp(quote, "\"torch_dtype\"", length) != 0)
        return NULL;
    const char *colon = quote + length + strspn(quote + length, json_space);
    if (*colon != ':')
        return NULL;
    const char *value = colon + 1 + strspn(colon + 1, json_space);
    return *value == '"' && names_float_type(value) ? value : NULL;
}

static bool replace_dtypes(const rt_text *config, rt_dtype dtype, rt_text *out)
{
    const char *copied = config->bytes;
    for (const char *at = copied; (at = strchr(at, '"'));) {
        const char *value = dtype_value(at, string_length(at));
        if (value) {
            rt_text_add(out, copied, (size_t)(value - copied));
            rt_json_add_string(out, rt_dtype_traits_of(dtype)->torch_name);
            at = value;
            copied = value + string_length(value);
        }
        at += string_length(at);
    }
    rt_text_add(out, copied, config->size - (size_t)(copied - config->bytes));
    return copied != config->bytes;
}

rt_status rt_config_set_dtype(rt_catalog *catalog, rt_dtype dtype, rt_error *err)
{
    rt_text config = {0}, changed = {0};
    rt_status status = rt_companion_read(catalog, "config.json", &config, err);
    if (status == RT_OK && config.bytes && replace_dtypes(&config, dtype, &changed))
        status = rt_companion_set(catalog, "config.json", &changed, err);
    rt_text_free(&config);
    rt_text_free(&changed);
    return status;
}
