#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

int rt_open_path(const char *path, int flags)
{
    return (int)TEMP_FAILURE_RETRY(open(path, flags | O_CLOEXEC, 0666));
}

bool rt_means_missing(int os_error)
{
    return os_error == ENOENT || os_error == ENOTDIR || os_error == ELOOP ||
           os_error == ENAMETOOLONG;
}

bool rt_means_unsupported(int os_error)
{
    return os_error == EINVAL || os_error == ENOSYS || os_error == EOPNOTSUPP;
}

bool rt_path_is_missing(const char *path)
{
    return access(path, F_OK) != 0 && rt_means_missing(errno);
}

bool rt_is_machine_failure(rt_status status, const rt_error *cause)
{
    if (status != RT_ERR_IO)
        return status == RT_ERR_NOMEM;
    int code = cause->os_error;
    return !rt_means_missing(code) && code != EACCES && code != EPERM && code != ENXIO;
}
