/* A file system that misbehaves on request. */
#ifndef TESTS_SUPPORT_FILE_SYSTEM_H
#define TESTS_SUPPORT_FILE_SYSTEM_H

#include <stddef.h>
#include <stdint.h>

/* Zero is the real file system. Set it only while no job runs. */
typedef struct file_system {
    /* Runs before each call of the C library that touches files, and returns an errno to fail it
     * with, or 0. Its own calls go straight through. While it is set, nothing waits for a disk. */
    int (*before)(const char *call);
    size_t longest_transfer; /* Of one read or write. */
    uint64_t free_bytes;
    unsigned descriptor_limit; /* Only what getrlimit() says. */
} file_system;

extern file_system pretend;

/* How many descriptors the process has open. */
size_t descriptor_count(void);

#endif
