/* One pass over a deflated range of a file. */
#include "containers/inflate.h"

#include "base/numbers.h"

#include <zlib.h>

#define INPUT_SIZE (32 * RT_KIB)
#define LEAST_INPUT 512

struct rt_inflater {
    rt_deflated rest; /* What is yet to be fetched. */
    z_stream stream;
    unsigned char input[INPUT_SIZE];
};

rt_status rt_inflater_new(const rt_deflated *source, rt_inflater **out, rt_error *err)
{
    rt_inflater *inflater = *out = rt_alloc(1, sizeof *inflater, err);
    if (!inflater)
        return RT_ERR_NOMEM;
    inflater->rest = *source;
    if (inflateInit2(&inflater->stream, -MAX_WBITS) == Z_OK)
        return RT_OK;
    free(inflater);
    *out = NULL;
    return rt_fail(err, RT_ERR_NOMEM, "out of memory: cannot start to inflate");
}

void rt_inflater_free(rt_inflater *inflater)
{
    if (inflater)
        inflateEnd(&inflater->stream);
    free(inflater);
}

/* Fetches no more than `wanted` bytes of output are likely to need, so that headers are cheap. */
static rt_status refill(rt_inflater *inflater, size_t wanted, rt_error *err)
{
    rt_deflated *rest = &inflater->rest;
    size_t size = RT_MIN(rest->stored_size, RT_MIN(wanted + LEAST_INPUT, INPUT_SIZE));
    RT_TRY(rt_file_read(rest->file, rest->offset, inflater->input, size, err));
    rest->offset += size;
    rest->stored_size -= size;
    inflater->stream.next_in = inflater->input;
    inflater->stream.avail_in = (uInt)size;
    return RT_OK;
}

rt_status rt_inflater_read(rt_inflater *inflater, void *bytes, size_t size, rt_error *err)
{
    z_stream *stream = &inflater->stream;
    stream->next_out = bytes;
    while (size) {
        if (!stream->avail_in)
            RT_TRY(refill(inflater, size, err));
        uInt room = stream->avail_out = (uInt)RT_MIN(size, UINT32_MAX);
        int result = inflate(stream, Z_NO_FLUSH);
        size -= room - stream->avail_out;
        if (result == Z_MEM_ERROR)
            return rt_fail(err, RT_ERR_NOMEM, "out of memory: cannot inflate");
        if (size && result != Z_OK)
            return rt_fail(err, RT_ERR_CORRUPT,
                           "%s: compressed data is damaged, so its checksum cannot hold: %s",
                           rt_file_name(inflater->rest.file),
                           stream->msg ? stream->msg : "it ends early");
    }
    return RT_OK;
}

rt_status rt_inflate_start(const rt_deflated *source, void *bytes, size_t size, rt_error *err)
{
    rt_inflater *inflater;
    RT_TRY(rt_inflater_new(source, &inflater, err));
    rt_status status = rt_inflater_read(inflater, bytes, size, err);
    rt_inflater_free(inflater);
    return status;
}
