/* The CUDA device as its users see it. This runs on the mock, and on a GPU where there is one. */
#include "base/error.h"
#include "codes.h"
#include "gpu_support.h"
#include "kernels/isa.h"
#include "retensor/retensor.h"

#include <stdio.h>

#define ON_GPU(dtype, first, ...) mirror(COUNTING(dtype, first, __VA_ARGS__))

static rt_tensor *empty(rt_dtype dtype, int ndim, const int64_t *shape)
{
    rt_tensor *tensor;
    require_ok(rt_tensor_empty(dtype, ndim, shape, gpu, &tensor, &test_error));
    return tensor;
}

/* The largest is many times a lane's two buffers, and 12 threads are more than there are lanes. */
static void transfers_of_any_size_arrive(void **state)
{
    (void)state;
    static const int64_t lengths[] = {1, 63, 65537, 3000001};
    for (size_t i = 0; i < 2 * RT_COUNT_OF(lengths); i++) {
        rt_run_opts run = {sizeof run, .threads = i % 2 ? 12 : 1};
        int64_t length = lengths[i / 2];
        size_t size = (size_t)length * sizeof(float);
        rt_tensor *source = COUNTING(RT_F32, (double)i, length), *there, *back;
        stall();
        require_ok(rt_tensor_clone(source, RT_DTYPE_NONE, gpu, &run, &there, &test_error));
        require_ok(
            rt_tensor_clone(there, RT_DTYPE_NONE, rt_device_host(), &run, &back, &test_error));
        rt_tensor *seen = fetch(there);
        require(memcmp(rt_tensor_data(seen), rt_tensor_data(source), size) == 0);
        require(memcmp(rt_tensor_data(back), rt_tensor_data(source), size) == 0);
        RELEASE(source, there, back, seen);
    }
}

static void host_memory_is_free_once_a_call_returns(void **state)
{
    (void)state;
    rt_tensor *source = COUNTING(RT_F32, 1, 1000), *there;
    stall();
    require_ok(rt_tensor_clone(source, RT_DTYPE_NONE, gpu, NULL, &there, &test_error));
    memset(rt_tensor_data(source), 0, 4000);
    require(gpu_counts_from(there, RT_F32, 1));
    RELEASE(source, there);
}

static void casts_give_the_scalar_kernels_bits(void **state)
{
    (void)state;
    static uint64_t bits[MOST_CODES], ours[MOST_CODES], expected[MOST_CODES];
    rt_run_opts run = {sizeof run, RT_RUN_ALLOW_OVERFLOW};
    for (rt_dtype a = RT_BOOL; !rt_dtype_is_packed(a); a++) {
        if (!rt_dtype_is_float(a))
            continue;
        size_t size = rt_dtype_size(a), count = fill_with_codes(bits, size);
        rt_tensor *from = empty(a, SHAPE((int64_t)count)), *to;
        put(rt_tensor_data(from), bits, count * size);
        for (rt_dtype b = RT_BOOL; !rt_dtype_is_packed(b); b++) {
            if (a == b || (!rt_dtype_is_float(b) && b != RT_I32))
                continue;
            bool overflows = rt_cast_with(&rt_isa_scalar, a, bits, b, expected, count);
            require_ok(rt_tensor_clone(from, b, NULL, &run, &to, &test_error));
            get(rt_tensor_data(to), ours, count * rt_dtype_size(b));
            assert_memory_equal(ours, expected, count * rt_dtype_size(b));
            assert_int_equal(rt_tensor_copy(from, to, NULL, NULL),
                             overflows ? RT_ERR_OVERFLOW : RT_OK);
            rt_tensor_release(to);
        }
        rt_tensor_release(from);
    }
}

static void strided_copies_leave_their_gaps_alone(void **state)
{
    (void)state;
    rt_tensor *whole, *column, *source = ON_GPU(RT_F64, 1, 3);
    require_ok(rt_tensor_zeros(RT_F32, SHAPE(3, 2), gpu, &whole, &test_error));
    require_ok(rt_tensor_view(whole, 5, SHAPE(3), DIMS(-2), &column, &test_error));
    require_ok(rt_tensor_copy(source, column, NULL, &test_error));
    rt_tensor *seen = fetch(whole);
    require_values(seen, 0, 3, 0, 2, 0, 1);

    rt_tensor *turned = mirror(counting_tensor(RT_F32, SHAPE(5, 70, 90), DIMS(1, 455, 5), NULL, 3));
    rt_tensor *upright = empty(RT_F32, SHAPE(5, 70, 90));
    require_ok(rt_tensor_copy(turned, upright, NULL, &test_error));
    require(gpu_counts_from(upright, RT_F32, 3));
    RELEASE(whole, column, source, seen, turned, upright);
}

static void misaligned_and_packed_elements_move(void **state)
{
    (void)state;
    const float values[] = {1, 2, 3};
    rt_tensor *bytes = empty(RT_U8, SHAPE(16)), *odd, *packed, *copy, *wide, *nibbles;
    rt_wrap_opts opts = {sizeof opts, .device = gpu};
    char *address = (char *)rt_tensor_data(bytes) + 1;
    put(address, values, sizeof values);
    require_ok(rt_tensor_wrap(address, RT_F32, SHAPE(3), &opts, &odd, &test_error));
    require_ok(rt_tensor_wrap(address, RT_F4, SHAPE(3, 8), &opts, &packed, &test_error));
    require_ok(rt_tensor_clone(odd, RT_DTYPE_NONE, NULL, NULL, &copy, &test_error));
    require_ok(rt_tensor_clone(odd, RT_F64, NULL, NULL, &wide, &test_error));
    require_ok(rt_tensor_clone(packed, RT_DTYPE_NONE, NULL, NULL, &nibbles, &test_error));
    require(gpu_counts_from(copy, RT_F32, 1) && gpu_counts_from(wide, RT_F64, 1));
    float seen[3];
    get(rt_tensor_data(nibbles), seen, sizeof seen);
    assert_memory_equal(seen, values, sizeof values);
    RELEASE(odd, packed, copy, wide, nibbles, bytes);
}

/* The caller writes before the plan and reads after it, and waits only at the end. */
static void a_kept_plan_is_ordered_with_the_callers_stream(void **state)
{
    (void)state;
    rt_tensor *parts[] = {ON_GPU(RT_F32, 0, 3), ON_GPU(RT_BF16, 3, 2)};
    rt_tensor *vector = empty(RT_F32, SHAPE(5));
    rt_copy_plan *plan;
    require_ok(rt_copy_plan_gather(parts, 2, vector, NULL, &plan, &test_error));
    float *host;
    require_cuda(cudaMallocHost((void **)&host, 12 * sizeof *host));
    for (size_t step = 0; step < 2; step++) {
        float *mine = host + 6 * step;
        mine[0] = 100 + (float)step;
        stall();
        require_cuda(
            cudaMemcpyAsync(rt_tensor_data(parts[0]), mine, 4, cudaMemcpyHostToDevice, stream));
        require_ok(rt_copy_plan_run(plan, &test_error));
        require_cuda(
            cudaMemcpyAsync(mine + 1, rt_tensor_data(vector), 20, cudaMemcpyDeviceToHost, stream));
    }
    rt_copy_plan_free(plan);
    RELEASE(parts[0], parts[1], vector);
    require_ok(rt_cuda_synchronize(gpu, &test_error));
    const float expected[] = {100, 100, 1, 2, 3, 4, 101, 101, 1, 2, 3, 4};
    assert_memory_equal(host, expected, sizeof expected);
    require_cuda(cudaFreeHost(host));
}

static void a_new_stream_follows_the_old_one(void **state)
{
    (void)state;
    rt_tensor *source = COUNTING(RT_F32, 9, 5000), *there, *wide;
    cudaStream_t old = stream;
    stall();
    require_ok(rt_tensor_clone(source, RT_DTYPE_NONE, gpu, NULL, &there, &test_error));
    require_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    require_ok(rt_cuda_set_stream(gpu, stream, &test_error));
    require_ok(rt_tensor_clone(there, RT_F64, NULL, NULL, &wide, &test_error));
    require(gpu_counts_from(wide, RT_F64, 9));
    require_cuda(cudaStreamDestroy(old));
    RELEASE(source, there, wide);
}

static void a_module_and_its_inputs_move_and_convert(void **state)
{
    (void)state;
    rt_tree *module = small_module(), *inputs = new_dict(), *moved;
    rt_tensor *weight = rt_tree_tensor(module, "fc.weight");
    rt_tensor *tied = give(module, "tied", alias_of(weight));
    give(inputs, "x", counting_tensor(RT_F32, SHAPE(4, 3), DIMS(1, 4), NULL, 20));
    rt_module_opts opts = {sizeof opts, .device = gpu};
    require_ok(rt_module_move(module, inputs, &opts, &moved, &test_error));
    require(gpu_counts_from(weight, RT_F32, 1));
    require(gpu_counts_from(rt_tree_tensor(moved, "x"), RT_F32, 20));

    opts.dtype = RT_BF16;
    require_ok(rt_module_convert(module, &opts, &test_error));
    require(gpu_counts_from(weight, RT_BF16, 1) && rt_tensor_data(tied) == rt_tensor_data(weight));
    require(gpu_counts_from(rt_tensor_grad(weight), RT_BF16, 101));
    require(gpu_counts_from(rt_tree_tensor(module, "steps"), RT_I64, 7));

    opts.device = rt_device_host();
    require_ok(rt_module_convert(module, &opts, &test_error));
    require(counts_from(weight, 1));
    rt_tree_free(moved);
    rt_tree_free(inputs);
    rt_tree_free(module);
}

static void an_overflow_is_named_and_changes_nothing(void **state)
{
    (void)state;
    rt_tree *module = new_dict();
    rt_tensor *small = give(module, "small", ON_GPU(RT_F32, 1, 9000));
    give(module, "large", ON_GPU(RT_F32, 60000, 9000));
    give(module, "larger", ON_GPU(RT_F32, 70000, 3));
    rt_module_opts opts = {sizeof opts, .dtype = RT_F16};
    require_error(rt_module_convert(module, &opts, &test_error), RT_ERR_OVERFLOW,
                  "cuda:0: tensor 'large': the value 65520 overflows F16");
    require(gpu_counts_from(small, RT_F32, 1));
    rt_tree_free(module);
}

static void a_kept_plan_forgets_its_last_overflow(void **state)
{
    (void)state;
    rt_tensor *from = ON_GPU(RT_F32, 70000, 1), *to = empty(RT_F16, SHAPE(1));
    rt_copy_plan *plan;
    require_ok(rt_copy_plan_new(&from, &to, 1, NULL, &plan, &test_error));
    require_error(rt_copy_plan_run(plan, &test_error), RT_ERR_OVERFLOW, "70000");
    put(rt_tensor_data(from), &(float){1}, sizeof(float));
    require_ok(rt_copy_plan_run(plan, &test_error));
    rt_copy_plan_free(plan);
    RELEASE(from, to);
}

static void flat_buffers_and_vectors_are_made_in_place(void **state)
{
    (void)state;
    rt_tensor *parts[] = {mirror(counting_tensor(RT_F32, SHAPE(2, 2), DIMS(1, 2), NULL, 1)),
                          ON_GPU(RT_F32, 5, 3)};
    require_ok(rt_tensor_set_requires_grad(parts[1], true, &test_error));
    rt_flat *flat;
    rt_flat_opts flat_opts = {sizeof flat_opts, .chunk = 4};
    require_ok(rt_flat_new(parts, 2, &flat_opts, &flat, &test_error));
    rt_tensor *buffer = rt_flat_buffer(flat, 0), *vector;
    rt_tensor *weights = fetch(buffer), *grads = fetch(rt_tensor_grad(buffer));
    require_values(weights, 1, 3, 2, 4, 5, 6, 7, 0);
    require_values(grads, 0, 0, 0, 0, 0, 0, 0, 0);

    require_ok(rt_vector_from_tensors(parts, 2, RT_BF16, NULL, &vector, &test_error));
    require(gpu_counts_from(vector, RT_BF16, 1));
    rt_tensor *fresh = ON_GPU(RT_F64, 11, 7);
    rt_vector_opts opts = {sizeof opts, RT_VECTOR_COPY};
    require_ok(rt_vector_to_parameters(fresh, parts, 2, &opts, &test_error));
    require(gpu_counts_from(parts[0], RT_F32, 11) && gpu_counts_from(parts[1], RT_F32, 15));
    rt_flat_free(flat);
    RELEASE(parts[0], parts[1], weights, grads, vector, fresh);
}

static void checkpoints_load_and_save(void **state)
{
    (void)state;
    rt_tree *saved = new_dict(), *loaded, *on_host;
    give(saved, "large", ON_GPU(RT_F32, 0, 1100, 700));
    give(saved, "steps", ON_GPU(RT_I64, 7, 2));
    const char *path = scratch_path("model.safetensors");
    require_ok(rt_tree_save(saved, path, NULL, NULL, &test_error));
    rt_checkpoint *file;
    require_ok(rt_checkpoint_open(path, NULL, &file, &test_error));
    require_ok(rt_load(file, NULL, &on_host, NULL, &test_error));
    require(counts_from(rt_tree_tensor(on_host, "large"), 0));

    rt_load_opts opts = {sizeof opts, .device = gpu, .dtype = RT_F64};
    stall();
    require_ok(rt_load(file, &opts, &loaded, NULL, &test_error));
    require(gpu_counts_from(rt_tree_tensor(loaded, "large"), RT_F64, 0));
    require(gpu_counts_from(rt_tree_tensor(loaded, "steps"), RT_I64, 7));

    rt_tree *module = new_dict();
    rt_tensor *turned = give(
        module, "large", mirror(counting_tensor(RT_F32, SHAPE(1100, 700), DIMS(1, 1100), NULL, 5)));
    give(module, "steps", empty(RT_I64, SHAPE(2)));
    require_ok(rt_module_load(module, file, NULL, NULL, &test_error));
    require(gpu_counts_from(turned, RT_F32, 0));
    rt_checkpoint_close(file);
    rt_tree_free(module);
    rt_tree_free(on_host);
    rt_tree_free(loaded);
    rt_tree_free(saved);
}

static void free_foreign(rt_dl_managed *managed)
{
    require_cuda(cudaStreamSynchronize(stream));
    require_cuda(cudaFree(managed->dl_tensor.data));
    managed->dl_tensor.data = NULL;
}

static void dlpack_goes_in_and_out(void **state)
{
    (void)state;
    enum {
        DL_CUDA = 2,
        DL_FLOAT = 2
    };
    rt_dl_managed foreign = {1, .deleter = free_foreign,
                             .dl_tensor = {NULL, DL_CUDA, 1, 1, {DL_FLOAT, 32, 1}, (int64_t[]){3}}};
    require_cuda(cudaMalloc(&foreign.dl_tensor.data, 12));
    put(foreign.dl_tensor.data, (const float[]){4, 5, 6}, 12);
    rt_tensor *taken, *wide;
    require_error(rt_tensor_from_dlpack(&foreign, gpu, &taken, &test_error), RT_ERR_ARG,
                  "not cuda:0");
    foreign.dl_tensor.device_id = 0;
    require_ok(rt_tensor_from_dlpack(&foreign, gpu, &taken, &test_error));
    require_ok(rt_tensor_clone(taken, RT_F64, NULL, NULL, &wide, &test_error));

    rt_dl_managed *given;
    require_ok(rt_tensor_to_dlpack(wide, &given, &test_error));
    RELEASE(taken, wide);
    require(!foreign.dl_tensor.data);
    require(given->dl_tensor.device_type == DL_CUDA && given->dl_tensor.device_id == 0);
    double seen[3];
    get(given->dl_tensor.data, seen, sizeof seen);
    require(seen[0] == 4 && seen[1] == 5 && seen[2] == 6);
    given->deleter(given);
}

static void bad_requests_are_refused(void **state)
{
    (void)state;
    rt_device *other;
    require_error(rt_cuda_open(999, NULL, &other, &test_error), RT_ERR_ARG,
                  "cuda:999: there is no");
    require_error(rt_cuda_open(0, cudaStreamPerThread, &other, &test_error), RT_ERR_ARG, "share");
    require_error(rt_cuda_set_stream(gpu, cudaStreamPerThread, &test_error), RT_ERR_ARG, "share");
    require_error(rt_cuda_set_stream(rt_device_host(), NULL, &test_error), RT_ERR_ARG,
                  "cpu is not");
    require_error(rt_cuda_synchronize(NULL, &test_error), RT_ERR_ARG, "NULL is not a CUDA device");

    rt_tensor *tensor;
    require_error(rt_tensor_empty(RT_U8, SHAPE(INT64_C(1) << 44), gpu, &tensor, &test_error),
                  RT_ERR_NOMEM, "cuda:0: cannot allocate: out of memory (17592186044416 bytes)");
    require_ok(rt_tensor_zeros(RT_F32, SHAPE(1), gpu, &tensor, &test_error));
    require(gpu_counts_from(tensor, RT_F32, 0));
    rt_tensor_release(tensor);
}

int main(void)
{
    enum {
        SKIPPED = 77
    };
    if (rt_cuda_open(0, NULL, &gpu, &test_error) == RT_ERR_UNSUPPORTED) {
        printf("skipped: %s\n", test_error.message);
        return SKIPPED;
    }
    rt_device_release(gpu);
    const struct CMUnitTest tests[] = {
        GPU_TEST(transfers_of_any_size_arrive),
        GPU_TEST(host_memory_is_free_once_a_call_returns),
        GPU_TEST(casts_give_the_scalar_kernels_bits),
        GPU_TEST(strided_copies_leave_their_gaps_alone),
        GPU_TEST(misaligned_and_packed_elements_move),
        GPU_TEST(a_kept_plan_is_ordered_with_the_callers_stream),
        GPU_TEST(a_new_stream_follows_the_old_one),
        GPU_TEST(a_module_and_its_inputs_move_and_convert),
        GPU_TEST(an_overflow_is_named_and_changes_nothing),
        GPU_TEST(a_kept_plan_forgets_its_last_overflow),
        GPU_TEST(flat_buffers_and_vectors_are_made_in_place),
        GPU_TEST(checkpoints_load_and_save),
        GPU_TEST(dlpack_goes_in_and_out),
        GPU_TEST(bad_requests_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
