/* The engine's energy counter, through the private IOReport library. It needs no privileges. */
#ifndef AG_ANE_POWER_H
#define AG_ANE_POWER_H

#include "ane/runtime.h"

/* Runs work(user), and gives the joules that the engine took meanwhile. Where there is no counter,
 * the status is AG_ERR_UNAVAILABLE. */
ag_status ag__ane_energy(const ag__ane_runtime *runtime, ag_status (*work)(void *user), void *user,
                         double *joules);

#endif
