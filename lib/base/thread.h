#ifndef AG_BASE_THREAD_H
#define AG_BASE_THREAD_H

#include "base/error.h"

#include <pthread.h>
#include <signal.h>
#include <string.h>

/* Starts a thread that takes no asynchronous signal, so that the host program's handlers run on its own. */
static inline ag_status ag__thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    static const int FAULTS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    sigset_t         blocked, before;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof FAULTS / sizeof FAULTS[0]; i++)
        sigdelset(&blocked, FAULTS[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? AG__FAIL(AG_ERR_MEMORY, "cannot start a thread: %s", strerror(error)) : AG_OK;
}

#endif
