/* Jansson's parser, made safe against a failed allocation. */
#ifndef RT_BASE_JSON_GUARD_H
#define RT_BASE_JSON_GUARD_H

#include <jansson.h>
#include <stdbool.h>

/* As json_loadb(), into `*out`. False if memory ran out. */
bool rt_json_guarded_load(const char *text, size_t size, size_t flags, json_t **out,
                          json_error_t *problem);

#endif
