/* The members of a checkpoint's archives that no tensor views, such as a ZeRO run's moments. They
 * have checksums too, which only a verification wants. */
#ifndef RT_CONTAINERS_ZIP_AUDIT_H
#define RT_CONTAINERS_ZIP_AUDIT_H

#include "containers/zip.h"

/* Has the catalog's keeper remember an open archive, and the members that become storage. */
rt_status rt_zip_enrol(rt_zip *zip, rt_catalog *catalog, rt_error *err);

typedef rt_status (*rt_zip_member_fn)(void *context, const rt_zip *zip, const rt_zip_member *member,
                                      rt_error *err);

/* Opens each enrolled archive again, and shows `visit` the members that have a checksum and that no
 * piece of the open checkpoint `catalog` lies in. */
rt_status rt_zip_visit_unused(const rt_catalog *catalog, rt_zip_member_fn visit, void *context,
                              rt_error *err);

#endif
