/* How much a job may make of the bytes that are stored. Zero strides, deflate, padding and cuts all
 * let a small file ask for any amount. Tensors in memory have no such limit. */
#ifndef RT_CATALOG_EXPANSION_H
#define RT_CATALOG_EXPANSION_H

#include "catalog/catalog.h"

/* Every job asks this of what it is about to read. */
rt_status rt_catalog_check_expansion(const rt_catalog *catalog, rt_error *err);

/* Fails if `bytes` are too many to make of the catalog's files. `cause` goes into the message. */
rt_status rt_catalog_check_growth(const rt_catalog *catalog, double bytes, const char *cause,
                                  rt_error *err);

/* Ask before cutting tensors into `count` parts in all. It passes up to rt_catalog_most_parts(). */
rt_status rt_catalog_check_parts(const rt_catalog *catalog, double count, rt_error *err);
double rt_catalog_most_parts(const rt_catalog *catalog);

/* Looking at a piece, to see whether a cut meets it, costs this share of making one. */
#define RT_PARTS_PER_LOOK (1.0 / 64)

#endif
