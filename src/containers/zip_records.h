/* The records of a ZIP archive, in the order in which they lie. Fields are little-endian.
 *
 *   for each member: local header, name, extra fields, data
 *   for each member: directory entry, name, extra fields, comment
 *   zip64 end record and its locator, if there are any
 *   end record, comment
 *
 * A count, size or offset that does not fit its field is all ones there, and is given in full by a
 * zip64 extra field or by the zip64 end record. */
#ifndef RT_CONTAINERS_ZIP_RECORDS_H
#define RT_CONTAINERS_ZIP_RECORDS_H

#define RT_ZIP_LOCAL_SIGN "PK\3\4"
#define RT_ZIP_ENTRY_SIGN "PK\1\2"
#define RT_ZIP_END64_SIGN "PK\6\6"
#define RT_ZIP_LOCATOR_SIGN "PK\6\7"
#define RT_ZIP_END_SIGN "PK\5\6"

enum {
    RT_ZIP_LOCAL_BYTES = 30,
    RT_ZIP_ENTRY_BYTES = 46,
    RT_ZIP_END64_BYTES = 56,
    RT_ZIP_LOCATOR_BYTES = 20,
    RT_ZIP_END_BYTES = 22,

    RT_ZIP_STORED = 0,
    RT_ZIP_DEFLATED = 8,

    RT_ZIP_FLAG_ENCRYPTED = 1 << 0,
    RT_ZIP_FLAG_UTF8 = 1 << 11,

    RT_ZIP_EXTRA_ZIP64 = 1
};

#endif
