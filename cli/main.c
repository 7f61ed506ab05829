#include "cli.h"

int main(int argc, char **argv)
{
    invocation call;
    invocation_read(argc, argv, &call);
    return invocation_run(&call);
}
