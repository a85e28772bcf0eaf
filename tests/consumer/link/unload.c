/* Loads the plugin in argv[1], which contains limitry, on a thread that exits after the plugin is
 * unloaded. The program then waits long enough for limitry's background threads to run. */

#define _GNU_SOURCE

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

struct thread_start {
    void *(*routine)(void *);
    void *argument;
};

static void *run_after_delay(void *pointer) {
    const struct thread_start start = *(struct thread_start *)pointer;
    free(pointer);
    usleep(100000);
    return start.routine(start.argument);
}

/* Overrides pthread_create to delay the start of every thread, as a busy machine may. A plugin is
 * then unloaded before its last thread starts. */
int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*routine)(void *),
                   void *argument) {
    int (*create)(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
    *(void **)&create = dlsym(RTLD_NEXT, "pthread_create");
    struct thread_start *start = malloc(sizeof *start);
    *start = (struct thread_start){routine, argument};
    return create(thread, attributes, run_after_delay, start);
}

static void *use_and_unload(void *path) {
    void *plugin = dlopen(path, RTLD_NOW);
    int (*run)(void);
    *(void **)&run = plugin ? dlsym(plugin, "main") : NULL;
    return run && run() == 0 && dlclose(plugin) == 0 ? path : NULL;
}

int main(int argc, char **argv) {
    pthread_t thread;
    void *result = NULL;
    return argc != 2 || pthread_create(&thread, NULL, use_and_unload, argv[1]) ||
           pthread_join(thread, &result) || !result || usleep(200000);
}
