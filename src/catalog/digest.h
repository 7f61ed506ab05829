/* A catalog as one number, so that processes can tell whether they have the same one. */
#ifndef RT_CATALOG_DIGEST_H
#define RT_CATALOG_DIGEST_H

#include "catalog/catalog.h"

/* Covers names, dtypes, shapes, and each piece's box and rank. */
uint64_t rt_catalog_digest(const rt_catalog *catalog);

/* Covers where each piece lies in its storage, and that storage's size and checksum. Rules such as
 * a transpose may change nothing else. */
uint64_t rt_catalog_digest_views(const rt_catalog *catalog);

#endif
