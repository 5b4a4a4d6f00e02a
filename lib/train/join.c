/* Trainers become a process group: they compare what a checkpoint would, and then take rank 0's state. */
#include "base/exchange.h"
#include "base/json.h"
#include "train/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

enum { KEY_BYTES = 256 };

/* All that the ranks must have in common, as one object. */
static ag_status describe(const ag_trainer *trainer, const ag__checkpoint_tensors *tensors, cJSON **out) {
    const ag_trainer_options *options = &trainer->options;
    const struct {
        const char *key;
        double      value;
    } recipe[] = {{"the number of steps", (double)options->steps},
                  {"the warm-up", (double)options->warmup},
                  {"the learning rate", options->learning_rate},
                  {"the clipping norm", options->clip},
                  {"the weight decay", options->weight_decay},
                  {"beta1", options->beta1},
                  {"beta2", options->beta2},
                  {"lean", options->lean != 0}};
    AG__TRY(ag__checkpoint_identity(trainer->model->graph, out));
    for (size_t i = 0; i < AG__COUNT(recipe); i++)
        AG__TRY(ag__json_set(*out, recipe[i].key, cJSON_CreateNumber(recipe[i].value)));
    ag__checksum_text shapes =
        ag__checkpoint_checksum_text(ag__checkpoint_hash_shapes(tensors->items, tensors->count));
    return ag__json_set(*out, "the hash of the trained parameters' names and shapes",
                        cJSON_CreateString(shapes.digits));
}

/* Compares one member, and takes it out of the object. */
static ag_status compare_member(const ag_exchange *exchange, cJSON *settings, const char *key) {
    cJSON *member = settings->child;
    while (member && strncmp(member->string, key, KEY_BYTES - 1) != 0)
        member = member->next;
    ag__string value = {0};
    if (member) ag__json_append(&value, member, false);
    cJSON_Delete(cJSON_DetachItemViaPointer(settings, member));
    ag_status status = ag_exchange_agree(exchange, value.failed ? AG__NO_MEMORY() : AG_OK);
    if (status == AG_OK) status = ag_exchange_compare(exchange, key, value.data ? value.data : "not set");
    free(value.data);
    return status;
}

/* Rank 0 calls out its keys. What another rank then has left, rank 0 lacks. */
static ag_status compare_settings(const ag_exchange *exchange, cJSON *settings) {
    for (;;) {
        struct {
            char is_there, name[KEY_BYTES];
        } key = {.is_there = (char)(settings->child != NULL)};
        if (settings->child) snprintf(key.name, sizeof key.name, "%s", settings->child->string);
        AG__TRY(exchange->broadcast(exchange->user, &key, sizeof key, 0));
        if (!key.is_there) break;
        AG__TRY(compare_member(exchange, settings, key.name));
    }
    if (!settings->child) return ag_exchange_agree(exchange, AG_OK);
    return ag_exchange_agree(
        exchange, AG__FAIL(AG_ERR_INVALID, "%s is set, but not on rank 0", settings->child->string));
}

static ag_status take_state(ag_trainer *trainer, const ag_exchange *exchange,
                            const ag__checkpoint_tensors *tensors) {
    ag__graph *graph = trainer->model->graph;
    /* Before the first update the state is zeros, except for the low bits of lean weights. */
    double has_state = trainer->progress.updates > 0 || trainer->options.lean;
    AG__TRY(exchange->combine(exchange->user, &has_state, 1, AG_MAX));
    AG__TRY(exchange->broadcast(exchange->user, &trainer->progress, sizeof trainer->progress, 0));
    for (size_t i = 0; i < graph->n_nodes; i++)
        AG__TRY(exchange->broadcast(exchange->user, &graph->nodes[i].range_shift, sizeof(int), 0));

    ag__runtime_weights_changed(trainer->model->runtime);
    for (const ag__stored_tensor *tensor = tensors->items; tensor < tensors->items + tensors->count; tensor++)
        if (has_state != 0 || ag__graph_param(graph, tensor->name))
            AG__TRY(exchange->broadcast(exchange->user, (void *)tensor->data,
                                        ag__checkpoint_tensor_bytes(tensor), 0));
    return AG_OK;
}

ag_status ag_trainer_join(ag_trainer *trainer, const ag_exchange *given) {
    if (!trainer || !given) return AG__FAIL(AG_ERR_INVALID, "ag_trainer_join: an argument is NULL");
    ag_exchange exchange;
    AG__TRY(ag__exchange_read(given, &exchange));
    AG__TRY(ag_exchange_compare(&exchange, "anegrad's version", ag_version()));
    AG__TRY(ag_exchange_compare(&exchange, "the precision", ag_device_precision(trainer->model->device)));

    ag__checkpoint_tensors tensors;
    ag__process_group     *group    = NULL;
    cJSON                 *settings = NULL;
    ag_status              own      = ag__checkpoint_list(trainer, &tensors);
    if (own == AG_OK) own = describe(trainer, &tensors, &settings);
    if (own == AG_OK) own = ag__process_group_create(trainer->model->graph, &exchange, &group);
    ag_status status = ag_exchange_agree(&exchange, own);
    if (status == AG_OK && own == AG_OK) status = compare_settings(&exchange, settings);
    if (status == AG_OK) status = take_state(trainer, &exchange, &tensors);
    cJSON_Delete(settings);
    ag__arena_free(&tensors.arena);

    ag__process_group_destroy(status == AG_OK ? trainer->group : group);
    if (status == AG_OK) trainer->group = group;
    return status;
}
