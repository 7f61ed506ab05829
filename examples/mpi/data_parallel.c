/* Trains y = W x + b on any number of ranks. Each takes its share of the samples, and one
 * all-reduce of the flat gradient joins them. Then the ranks save their rows as one set.
 *     mpicc data_parallel.c -o data_parallel $(pkg-config --cflags --libs retensor-mpi)
 *     mpirun -n 4 ./data_parallel trained/ && retensor inspect trained/ */
#include <retensor/mpi.h>
#include <retensor/retensor.h>

#include <stdio.h>
#include <stdlib.h>

enum {
    INPUTS = 4,
    OUTPUTS = 6,
    SAMPLES = 1 << INPUTS,
    STEPS = 20
};

static rt_error error;
static int rank, world_size;

static void check(rt_status status)
{
    if (status != RT_OK) {
        fprintf(stderr, "rank %d: %s\n", rank, error.message);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
}

static rt_tensor *new_parameter(int ndim)
{
    rt_tensor *tensor;
    check(rt_tensor_zeros(RT_F32, ndim, (int64_t[]){OUTPUTS, INPUTS}, NULL, &tensor, &error));
    check(rt_tensor_set_requires_grad(tensor, true, &error));
    return tensor;
}

/* What the model should learn. */
static float target(int output, const float *x)
{
    float y = (float)output / 3;
    for (int i = 0; i < INPUTS; i++)
        y += (float)(output - i) / 7 * x[i];
    return y;
}

/* Adds this rank's part of the gradients of the mean squared error. The samples are every input of
 * ones and minus ones. */
static void backward(const rt_tensor *weight, const rt_tensor *bias)
{
    const float *w = rt_tensor_data(weight), *b = rt_tensor_data(bias);
    float *dw = rt_tensor_data(rt_tensor_grad(weight)), *db = rt_tensor_data(rt_tensor_grad(bias));
    for (int sample = rank; sample < SAMPLES; sample += world_size) {
        float x[INPUTS];
        for (int i = 0; i < INPUTS; i++)
            x[i] = sample >> i & 1 ? 1 : -1;
        for (int o = 0; o < OUTPUTS; o++) {
            float miss = b[o] - target(o, x);
            for (int i = 0; i < INPUTS; i++)
                miss += w[o * INPUTS + i] * x[i];
            for (int i = 0; i < INPUTS; i++)
                dw[o * INPUTS + i] += 2 * miss * x[i] / SAMPLES;
            db[o] += 2 * miss / SAMPLES;
        }
    }
}

/* One message and one loop, however many parameters there are. */
static void sgd_step(const rt_tensor *buffer)
{
    float *weights = rt_tensor_data(buffer), *grads = rt_tensor_data(rt_tensor_grad(buffer));
    int count = (int)rt_tensor_element_count(buffer);
    MPI_Allreduce(MPI_IN_PLACE, grads, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) {
        weights[i] -= 0.1f * grads[i];
        grads[i] = 0;
    }
}

/* A layout gives each rank ceil(rows / ranks) rows, while they last. */
static void add_own_rows(rt_tree *tree, const char *name, rt_tensor *parameter)
{
    int ndim = rt_tensor_ndim(parameter), chunk = (OUTPUTS + world_size - 1) / world_size;
    int first = rank * chunk < OUTPUTS ? rank * chunk : OUTPUTS;
    int64_t shape[] = {first + chunk < OUTPUTS ? chunk : OUTPUTS - first, INPUTS};
    rt_tensor *rows;
    check(rt_tensor_view(parameter, first * (ndim == 2 ? INPUTS : 1), ndim, shape, NULL, &rows,
                         &error));
    check(rt_tree_add_leaf(tree, name, rt_tensor_leaf(rows), &error));
    rt_tensor_release(rows);
}

static void save(rt_tensor *weight, rt_tensor *bias, const char *folder)
{
    char text[128];
    int size = snprintf(text, sizeof text,
                        "{\"mesh\": {\"dp\": %d},"
                        " \"tensors\": [{\"match\": \"*\", \"split\": [\"dp\"]}]}",
                        world_size);
    rt_layout *layout;
    check(rt_layout_parse(text, (size_t)size, &layout, &error));
    rt_tree *tree;
    check(rt_tree_new(RT_TREE_DICT, NULL, &tree, &error));
    add_own_rows(tree, "weight", weight);
    add_own_rows(tree, "bias", bias);

    rt_transport *transport;
    check(rt_mpi_transport_new(MPI_COMM_WORLD, &transport, &error));
    rt_convert_opts opts = RT_CONVERT_OPTS_INIT;
    opts.flags = RT_CONVERT_FORCE;
    opts.layout = layout;
    check(rt_collective_save(transport, tree, folder, &opts, NULL, &error));
    if (rank == 0)
        printf("%d ranks took %d steps and saved %s\n", world_size, STEPS, folder);
    rt_transport_free(transport);
    rt_tree_free(tree);
    rt_layout_free(layout);
}

int main(int argc, char **argv)
{
    int threads;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threads);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world_size);

    rt_tensor *weight = new_parameter(2), *bias = new_parameter(1);
    rt_flat *flat;
    check(rt_flat_new((rt_tensor *[]){weight, bias}, 2, NULL, &flat, &error));
    for (int step = 0; step < STEPS; step++) {
        backward(weight, bias);
        sgd_step(rt_flat_buffer(flat, 0));
    }
    save(weight, bias, argc > 1 ? argv[1] : "trained");

    rt_flat_free(flat);
    rt_tensor_release(weight);
    rt_tensor_release(bias);
    MPI_Finalize();
    return EXIT_SUCCESS;
}
