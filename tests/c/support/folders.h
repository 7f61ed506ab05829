/* Looking at what jobs have written. */
#ifndef TESTS_SUPPORT_FOLDERS_H
#define TESTS_SUPPORT_FOLDERS_H

#include "support/check.h"

/* A hash of a file's bytes, or of the names and bytes of all that a folder holds. */
uint64_t hash_of_path(const char *path);

#endif
