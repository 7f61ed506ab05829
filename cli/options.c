/* The command line. Each option is a row that says where its value goes. */
#include "cli.h"

#include "retensor/limit.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

typedef enum option_kind {
    SWITCH,
    FLAG,
    TEXT,
    LIST,
    COUNT,
    RANKS,
    SIZE,
    REAL,
    DTYPE,
    REPLICAS,
    LIMIT
} option_kind;

typedef struct option {
    const char *name, *value;
    unsigned commands;
    option_kind kind;
    size_t field; /* Within `arguments`. */
    uint32_t flag;
    const char *help;
} option;

/* Prints the error, and is false. */
#define refuse(...) (fail(__VA_ARGS__), false)

#define AT(field) offsetof(arguments, field)
#define JOBS (CONVERT | DIFF | VERIFY)
#define ALL (INSPECT | JOBS | LAYOUT)
#define REWRITING (CONVERT | LAYOUT)

static const option options[] = {
    {"--to", "FORMAT", CONVERT, TEXT, AT(convert.format), 0,
     "safetensors, torch, dcp, mindspore or npz; default: by DST's ending"},
    {"--dtype", "TYPE", REWRITING, DTYPE, AT(convert.dtype), 0,
     "cast floats to bf16, f16, f32, f64, e4m3fn or e5m2"},
    {"--keep-dtype", "GLOB", REWRITING, LIST, AT(convert.keep_dtype), 0,
     "do not cast these tensors"},
    {"--allow-overflow", NULL, CONVERT, FLAG, AT(run.flags), RT_RUN_ALLOW_OVERFLOW,
     "let a cast overflow finite values"},
    {"--layout", "FILE", CONVERT, TEXT, AT(layout), 0,
     "write one file for each rank of this layout"},
    {"--tp", "N", REWRITING, RANKS, AT(convert.tp), 0,
     "split among N ranks, by the model's config.json"},
    {"--src-layout", "FILE", ALL, TEXT, AT(src_layout), 0,
     "the layout of rank files that do not describe themselves"},
    {"--replicas", "compare|first", CONVERT | DIFF, REPLICAS, AT(run.flags), RT_RUN_FIRST_REPLICA,
     "compare all copies (default), or read the lowest rank's"},
    {"--select", "PREFIX", REWRITING, TEXT, AT(convert.select), 0,
     "keep what lies under the prefix, and strip it"},
    {"--include", "GLOB", REWRITING, LIST, AT(convert.include), 0, "keep only these tensors"},
    {"--exclude", "GLOB", REWRITING, LIST, AT(convert.exclude), 0, "leave these tensors out"},
    {"--rename", "'REGEX=>TEXT'", REWRITING, LIST, AT(convert.rename), 0,
     "replace each match in each name; \\1 is a group"},
    {"--rules", "NAME|FILE", REWRITING, LIST, AT(convert.rules), 0,
     "unwrap, meta-llama, fuse-qkv, stack-experts and others, or a file"},
    {"--max-file-size", "SIZE", CONVERT, SIZE, AT(convert.max_file_size), 0,
     "start a new shard at this size (default 5GB)"},
    {"--atol", "X", DIFF, REAL, AT(diff.atol), 0, "absolute tolerance"},
    {"--rtol", "X", DIFF, REAL, AT(diff.rtol), 0, "tolerance relative to B"},
    {"--json", NULL, INSPECT | DIFF, SWITCH, AT(json), 0, "print JSON"},
    {"--all", NULL, INSPECT, SWITCH, AT(all), 0, "list every tensor and rank, without folding"},
    {"--optimizer", NULL, ALL, FLAG, AT(open.flags), RT_OPEN_OPTIMIZER,
     "include the optimizer of a ZeRO or per-rank DTensor run"},
    {"--max-expansion", "N", ALL, COUNT, AT(open.max_expansion), 0,
     "tensor bytes allowed for each stored byte (default 2000)"},
    {"--limit", "NAME=N", ALL, LIMIT, 0, 0, "raise a limit that a refusal names"},
    {"--memory", "SIZE", JOBS, SIZE, AT(run.memory), 0, "memory for buffers (default 40MiB)"},
    {"--threads", "N", JOBS, COUNT, AT(run.threads), 0, "default: one for each processor, up to 8"},
    {"--dry-run", NULL, CONVERT, FLAG, AT(convert.flags), RT_CONVERT_DRY_RUN,
     "show the output's sizes and the memory needed; write nothing"},
    {"--force", NULL, CONVERT, FLAG, AT(convert.flags), RT_CONVERT_FORCE,
     "replace a checkpoint at DST"},
    {"--no-sync", NULL, CONVERT, FLAG, AT(convert.flags), RT_CONVERT_NO_SYNC,
     "do not wait for the disk"},
    {"--quiet", NULL, JOBS, SWITCH, AT(quiet), 0, "no progress bar and no summary"},
    {"--help", NULL, ALL, SWITCH, AT(help), 0, "show this help"},
};

enum {
    OPTION_COUNT = sizeof options / sizeof options[0],
    LONGEST_WORD = 40
};

void print_options(const command *chosen)
{
    for (const option *row = options; row < options + OPTION_COUNT; row++) {
        if (!(row->commands & chosen->bit))
            continue;
        int width = printf("  %s %s%s", row->name, row->value ? row->value : "",
                           row->kind == LIST || row->kind == LIMIT ? "..." : "");
        printf("%*s%s\n", 29 - width, "", row->help);
    }
}

static size_t edit_distance(const char *a, const char *b)
{
    size_t length = strlen(b), row[LONGEST_WORD + 1];
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            size_t change = diagonal + (tolower((unsigned char)*a) != b[j - 1]);
            size_t gap = 1 + (row[j] < row[j - 1] ? row[j] : row[j - 1]);
            diagonal = row[j];
            row[j] = gap < change ? gap : change;
        }
    }
    return row[length];
}

const char *nearest_word(const char *word, const char *const *candidates, size_t count)
{
    const char *nearest = NULL;
    size_t length = strlen(word), least = length > 8 ? 4 : 3;
    for (size_t i = 0; i < count; i++) {
        bool is_start = length > 3 && strncmp(word, candidates[i], length) == 0;
        size_t distance = is_start ? 1 : edit_distance(word, candidates[i]);
        if (distance < least) {
            nearest = candidates[i];
            least = distance;
        }
    }
    return nearest;
}

static const option *find_option(const command *chosen, const char *word)
{
    char name[LONGEST_WORD];
    word = strcmp(word, "-h") == 0 ? "--help" : word;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    const char *names[OPTION_COUNT];
    size_t count = 0;
    for (const option *row = options; row < options + OPTION_COUNT; row++) {
        bool applies = row->commands & chosen->bit;
        if (strcmp(name, row->name) == 0) {
            if (!applies)
                fail("%s is not an option of `retensor %s`", name, chosen->name);
            return applies ? row : NULL;
        }
        if (applies)
            names[count++] = row->name;
    }
    const char *nearest = nearest_word(name, names, count);
    if (nearest)
        fail("unknown option '%s'; did you mean '%s'?", name, nearest);
    else
        fail("unknown option '%s'; see `retensor %s --help`", name, chosen->name);
    return NULL;
}

/* KB and MB are powers of 1000, as on the Hugging Face hub; KiB and MiB are powers of 1024. */
static double unit_size(const char *unit)
{
    static const char prefixes[] = "KMGT";
    unit += strspn(unit, " ");
    if (!*unit || strcasecmp(unit, "B") == 0)
        return 1;
    const char *prefix = strchr(prefixes, toupper((unsigned char)*unit));
    bool binary = !strcasecmp(unit + 1, "iB") || !strcasecmp(unit + 1, "i");
    if (!prefix || (unit[1] && !binary && strcasecmp(unit + 1, "B") != 0))
        return NAN;
    return pow(binary ? 1024 : 1000, (double)(prefix - prefixes + 1));
}

static bool store_number(const option *row, const char *value, void *field)
{
    char *end;
    double number = strtod(value, &end);
    number *= end == value ? NAN : row->kind == SIZE ? unit_size(end) : *end ? NAN : 1;
    if (row->kind == REAL && number >= 0) {
        *(double *)field = number;
        return true;
    }
    if (number >= 1 && number < 0x1p63 && (row->kind == SIZE || number == floor(number))) {
        if (row->kind == RANKS) /* The library refuses far fewer than the field holds. */
            *(uint32_t *)field = (uint32_t)fmin(number, UINT32_MAX);
        else
            *(uint64_t *)field = (uint64_t)round(number);
        return true;
    }
    fail("%s needs %s, not '%s'", row->name,
         row->kind == SIZE   ? "a size such as 500MB or 64MiB"
         : row->kind == REAL ? "a number, 0 or more"
                             : "a whole number, 1 or more",
         value);
    return false;
}

static bool set_limit(const option *row, const char *setting)
{
    const char *equals = strchr(setting, '=');
    if (!equals)
        return refuse("%s needs the form NAME=N, not '%s'", row->name, setting);
    char name[LONGEST_WORD];
    snprintf(name, sizeof name, "%.*s", (int)(equals - setting), setting);
    uint64_t value;
    rt_error err;
    if (!store_number(&(option){row->name, .kind = SIZE}, equals + 1, &value))
        return false;
    return rt_limit_set(name, value, &err) == RT_OK || refuse("%s: %s", row->name, err.message);
}

/* A list has room for every word of the command line. */
static void append(const char ***list, const char *value, int word_count)
{
    if (!*list)
        *list = allocate((size_t)word_count + 1, sizeof **list);
    const char **end = *list;
    while (*end)
        end++;
    *end = value;
}

static bool store(const option *row, const char *value, int word_count, arguments *args)
{
    void *field = (char *)args + row->field;
    rt_error err;
    switch (row->kind) {
    case SWITCH:
        *(bool *)field = true;
        return true;
    case FLAG:
        *(uint32_t *)field |= row->flag;
        return true;
    case TEXT:
        /* A second --select looks like a second prefix, but would replace the first. */
        if (*(const char **)field && strcmp(*(const char **)field, value) != 0)
            return refuse("%s is given twice, but takes only one %s", row->name, row->value);
        *(const char **)field = value;
        return true;
    case LIST:
        append(field, value, word_count);
        return true;
    case DTYPE:
        return rt_dtype_parse(value, field, &err) == RT_OK ||
               refuse("%s: %s", row->name, err.message);
    case REPLICAS:
        *(uint32_t *)field &= ~row->flag;
        *(uint32_t *)field |= strcmp(value, "first") == 0 ? row->flag : 0;
        return !strcmp(value, "first") || !strcmp(value, "compare") ||
               refuse("%s needs 'compare' or 'first', not '%s'", row->name, value);
    case LIMIT:
        return set_limit(row, value);
    default:
        return store_number(row, value, field);
    }
}

/* Reads the option at `*at`, and moves past a value that follows it. */
static bool parse_option(const command *chosen, int count, char **words, int *at, arguments *args)
{
    const option *row = find_option(chosen, words[*at]);
    if (!row)
        return false;
    const char *equals = strchr(words[*at], '=');
    if (!row->value)
        return equals ? refuse("%s takes no value", row->name) : store(row, "", count, args);
    if (!equals && (*at + 1 == count || strncmp(words[*at + 1], "--", 2) == 0))
        return refuse("%s needs a value: %s %s", row->name, row->name, row->value);
    return store(row, equals ? equals + 1 : words[++*at], count, args);
}

bool parse_arguments(const command *chosen, int count, char **words, arguments *args)
{
    *args = (arguments){.open = RT_OPEN_OPTS_INIT,
                        .run = RT_RUN_OPTS_INIT,
                        .convert = RT_CONVERT_OPTS_INIT,
                        .diff = RT_DIFF_OPTS_INIT};
    args->convert.run = args->diff.run = &args->run;
    int path_count = 0;
    bool only_paths = false;
    for (int at = 0; at < count; at++) {
        const char *word = words[at];
        if (!only_paths && strcmp(word, "--") == 0) {
            only_paths = true;
        } else if (!only_paths && word[0] == '-' && word[1]) {
            if (!parse_option(chosen, count, words, &at, args))
                return false;
        } else if (path_count < chosen->path_count) {
            args->paths[path_count++] = word;
        } else {
            return refuse("`retensor %s` takes %s, so '%s' is one too many; put patterns in quotes",
                          chosen->name, chosen->paths, word);
        }
    }
    return args->help || path_count == chosen->path_count ||
           refuse("usage: retensor %s %s [OPTION]...; see `retensor %s --help`", chosen->name,
                  chosen->paths, chosen->name);
}

void free_arguments(arguments *args)
{
    for (const option *row = options; row < options + OPTION_COUNT; row++) {
        if (row->kind == LIST)
            free(*(void **)((char *)args + row->field));
    }
}
