#include "base/map.h"

#include "base/memory.h"
#include "base/numbers.h"

#include <stdbool.h>
#include <string.h>

struct rt_map_slot {
    const void *key;
    void *value;
};

uint64_t rt_hash(uint64_t hash, const void *bytes, size_t size)
{
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

/* Names come from files, and with a known hash they could all be chosen to collide. The address is
 * random in each process, and no output depends on it, since a map has no order. */
static uint64_t secret_start(void)
{
    static const char anchor;
    return RT_HASH_START * (uintptr_t)&anchor;
}

/* The slot that holds `key`, or the free one where it belongs. */
static struct rt_map_slot *find_slot(const rt_map *map, const void *key, bool by_string)
{
    uint64_t hash = by_string ? rt_hash(secret_start(), key, strlen(key)) : (uintptr_t)key;
    /* Multiplying spreads the low bits, which addresses and FNV both leave uneven. */
    for (size_t at = (hash * RT_GOLDEN_RATIO) >> 32;; at++) {
        struct rt_map_slot *slot = &map->slots[at & (map->capacity - 1)];
        if (!slot->key || slot->key == key || (by_string && strcmp(slot->key, key) == 0))
            return slot;
    }
}

static rt_status put(rt_map *map, const void *key, bool by_string, void *value, rt_error *err)
{
    if (map->count >= map->capacity / 2) {
        rt_map grown = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 16};
        grown.slots = rt_alloc(grown.capacity, sizeof *grown.slots, err);
        if (!grown.slots)
            return RT_ERR_NOMEM;
        for (size_t i = 0; i < map->capacity; i++) {
            if (map->slots[i].key)
                *find_slot(&grown, map->slots[i].key, by_string) = map->slots[i];
        }
        free(map->slots);
        *map = grown;
    }
    struct rt_map_slot *slot = find_slot(map, key, by_string);
    map->count += !slot->key;
    *slot = (struct rt_map_slot){key, value};
    return RT_OK;
}

void *rt_map_get(const rt_map *map, const char *key)
{
    return map->count ? find_slot(map, key, true)->value : NULL;
}

void *rt_map_get_address(const rt_map *map, const void *key)
{
    return map->count ? find_slot(map, key, false)->value : NULL;
}

rt_status rt_map_put(rt_map *map, const char *key, void *value, rt_error *err)
{
    return put(map, key, true, value, err);
}

rt_status rt_map_put_address(rt_map *map, const void *key, void *value, rt_error *err)
{
    return put(map, key, false, value, err);
}

void rt_map_free(rt_map *map)
{
    free(map->slots);
    *map = (rt_map){0};
}
