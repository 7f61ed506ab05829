/* A trainer hands its weights to an inference layout after every step. The first ranks train, and
 * hold rows in f32. The last two serve, and get columns in bf16.
 *     mpicc reshard.c $(pkg-config --cflags --libs retensor-mpi) && mpirun -n 4 ./a.out [STEPS] */
#include <retensor/mpi.h>
#include <retensor/retensor.h>

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    ROWS = 7,
    COLUMNS = 5,
    SERVERS = 2
};

static rt_error error;

static void check(rt_status status)
{
    if (status != RT_OK) {
        fprintf(stderr, "%s\n", error.message);
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    }
}

static rt_layout *layout_of(int ranks, const char *split)
{
    char text[128];
    int size = snprintf(text, sizeof text,
                        "{\"mesh\": {\"x\": %d}, \"tensors\": [{\"match\": \"*\", \"split\": %s}]}",
                        ranks, split);
    rt_layout *layout;
    check(rt_layout_parse(text, (size_t)size, &layout, &error));
    return layout;
}

/* This trainer's rows of a matrix that counts from zero. */
static rt_tree *new_model(int rank, int trainers)
{
    int share = (ROWS + trainers - 1) / trainers, first = rank * share;
    int rows = first >= ROWS ? 0 : ROWS - first < share ? ROWS - first : share;
    rt_tensor *weight;
    check(rt_tensor_empty(RT_F32, 2, (int64_t[]){rows, COLUMNS}, NULL, &weight, &error));
    float *values = rt_tensor_data(weight);
    for (int i = 0; i < rows * COLUMNS; i++)
        values[i] = (float)(first * COLUMNS + i);

    rt_tree *model;
    check(rt_tree_new(RT_TREE_DICT, NULL, &model, &error));
    check(rt_tree_add_leaf(model, "weight", rt_tensor_leaf(weight), &error));
    rt_tensor_release(weight);
    return model;
}

static void train(rt_tensor *weight)
{
    float *values = rt_tensor_data(weight);
    for (int64_t i = 0; i < rt_tensor_element_count(weight); i++)
        values[i] += 0.1F;
}

static void show(int rank, const rt_tensor *served)
{
    rt_tensor *wide;
    check(rt_tensor_clone(served, RT_F32, NULL, NULL, &wide, &error));
    const float *values = rt_tensor_data(wide);
    printf("rank %d serves", rank);
    for (int64_t i = 0; i < rt_tensor_element_count(wide); i++)
        printf(" %.9g", values[i]);
    printf("\n");
    rt_tensor_release(wide);
}

int main(int argc, char **argv)
{
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    rt_transport *transport;
    check(rt_mpi_transport_new(MPI_COMM_WORLD, &transport, &error));
    int rank = rt_transport_rank(transport), world_size = rt_transport_world_size(transport);
    int trainers = world_size > 3 ? world_size - SERVERS : world_size; /* Few ranks do both. */

    rt_layout *by_rows = layout_of(trainers, "[\"x\"]");
    rt_layout *by_columns = layout_of(SERVERS, "[null, \"x\"]");
    rt_tree *model = rank < trainers ? new_model(rank, trainers) : NULL;

    rt_reshard_side from = RT_RESHARD_SIDE_INIT, to = RT_RESHARD_SIDE_INIT;
    from.layout = by_rows;
    from.tensors = model;
    to.layout = by_columns;
    to.ranks = RT_INTS(world_size - 2, world_size - 1);
    rt_reshard_opts opts = RT_RESHARD_OPTS_INIT;
    opts.dtype = RT_BF16;
    rt_reshard *plan;
    check(rt_reshard_new(transport, &from, &to, &opts, &plan, &error));
    const rt_reshard_info *info = rt_reshard_describe(plan);
    printf("rank %d sends %" PRIu64 " bytes a step\n", rank, info->bytes_sent);
    fflush(stdout);

    for (long steps = argc > 1 ? strtol(argv[1], NULL, 10) : 3; steps > 0; steps--) {
        if (model)
            train(rt_tree_tensor(model, "weight"));
        check(rt_reshard_run(plan, &error));
    }
    const rt_tensor *served = rt_tree_tensor(info->tensors, "weight");
    if (served)
        show(rank, served);

    rt_reshard_free(plan);
    rt_tree_free(model);
    rt_layout_free(by_columns);
    rt_layout_free(by_rows);
    rt_transport_free(transport);
    MPI_Finalize();
    return EXIT_SUCCESS;
}
