#include "cli.h"

rt_status open_source(const arguments *args, const char *path, const char *layout_path,
                      rt_checkpoint **out, rt_error *err)
{
    *out = NULL;
    rt_layout *layout = NULL;
    rt_status status = layout_path ? rt_layout_open(layout_path, &layout, err) : RT_OK;
    rt_open_opts opts = args->open;
    opts.layout = layout;
    if (status == RT_OK)
        status = rt_checkpoint_open(path, &opts, out, err);
    rt_layout_free(layout);
    return status;
}
