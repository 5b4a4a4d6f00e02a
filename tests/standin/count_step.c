/* count_step CONFIG BATCH SEQ: trains for two steps on the stand-in, and prints what the second one
 * cost as JSON. */
#include <anegrad/anegrad.h>

#include "standin/standin.h"

#include <stdio.h>
#include <stdlib.h>

static const char *const names[] = {"compiles",     "loads",         "evaluations",     "flops",
                                    "bytes_read",   "bytes_written", "bytes_from_host", "host_copies",
                                    "large_writes", "surfaces_made"};
enum { N_NAMES = sizeof names / sizeof *names };

static ag_status count(ag_trainer *trainer, size_t batch, const int32_t *tokens) {
    long      before[N_NAMES];
    ag_status status = ag_trainer_step(trainer, batch, tokens, tokens + 1, NULL);
    for (size_t i = 0; i < N_NAMES; i++)
        before[i] = standin_count(names[i]);
    if (status == AG_OK) status = ag_trainer_step(trainer, batch, tokens + 1, tokens + 2, NULL);
    if (status != AG_OK) return status;
    printf("{\"source\": \"stand-in\", \"most_programs\": %ld", standin_count("most_programs"));
    for (size_t i = 0; i < N_NAMES; i++)
        printf(", \"%s\": %ld", names[i], standin_count(names[i]) - before[i]);
    puts("}");
    return AG_OK;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fputs("usage: count_step CONFIG BATCH SEQ\n", stderr);
        return 2;
    }
    ag_device_options  on      = {.size = sizeof on, .name = "ane"};
    ag_trainer_options options = {
        .size = sizeof options, .batch = strtoul(argv[2], NULL, 10), .seq = strtoul(argv[3], NULL, 10)};
    size_t   n_tokens = options.batch * options.seq + 2;
    int32_t *tokens   = calloc(n_tokens, sizeof *tokens);
    if (!tokens) return 1;
    for (size_t i = 0; i < n_tokens; i++)
        tokens[i] = (int32_t)(i * i % 251);
    ag_device  *device  = NULL;
    ag_model   *model   = NULL;
    ag_trainer *trainer = NULL;
    ag_status   status  = ag_device_create(&on, &device);
    if (status == AG_OK) status = ag_model_create(device, argv[1], NULL, &model);
    if (status == AG_OK) status = ag_trainer_create(model, &options, &trainer);
    if (status == AG_OK) status = count(trainer, options.batch, tokens);
    if (status != AG_OK) fprintf(stderr, "%s\n", ag_last_error());
    ag_trainer_destroy(trainer);
    ag_model_destroy(model);
    ag_device_destroy(device);
    free(tokens);
    return status != AG_OK;
}
