/* Runs a command, then prints its peak resident size and the bytes that it read, on a last line. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* The kernel adds a child's reads to its parent's once the child is waited for. */
static long long bytes_read(void)
{
    char line[64] = "";
    FILE *counts = fopen("/proc/self/io", "r");
    if (!counts)
        return 0;
    const char *space = fgets(line, sizeof line, counts) ? strchr(line, ' ') : NULL;
    fclose(counts);
    return space ? strtoll(space, NULL, 10) : 0;
}

int main(int argc, char **argv)
{
    long long before = bytes_read();
    pid_t child = argc > 1 ? fork() : -1;
    if (child == 0) {
        execvp(argv[1], argv + 1);
        perror(argv[1]);
        _exit(127);
    }
    int status;
    struct rusage usage;
    if (child < 0 || wait4(child, &status, 0, &usage) < 0)
        return 127;
    printf("%ld %lld\n", usage.ru_maxrss * 1024, bytes_read() - before);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
