/* What the operating system says of time, memory and disks. Sizes are in bytes. */
#ifndef CLI_TRAIN_MACHINE_H
#define CLI_TRAIN_MACHINE_H

/* Seconds from an arbitrary start. The clock stands still while the machine sleeps. */
double train_now(void);

double train_resident_memory(void);
double train_peak_memory(void);
/* The machine's memory, or the lowest limit of the process and its control groups. */
double train_memory_limit(void);

/* On the disk that holds `path`, or would hold it. Infinite if the system does not say. */
double train_free_disk(const char *path);

#endif
