#include "inference/packing.h"

#include <stdlib.h>

enum {
    CPU_COLUMN_ALIGN = 16,  /* the widest vector */
    N_HALVINGS       = 3,   /* of the widest pass, on a device where compiling is dear */
    GROUP_MEMBERS    = 1024 /* packed together; the work grows with its square */
};

static size_t widest(const ag__plan_spec *limits) {
    return ag__size_mul(limits->batch, limits->seq);
}

/* Equal targets in a shared column go through the head once, with their weights added. In fp16 the sum could
 * overflow, and the head's widths are fixed anyway. */
static bool merges_targets(const ag__plan_spec *limits) {
    return !limits->traits.needs_scaling && !limits->traits.own_ports;
}

/* ---- Shapes ---- */

static size_t halved_to_fit(const ag__device_traits *traits, size_t width, size_t needed, size_t n_halvings) {
    for (; n_halvings > 0 && ag__device_pitch(traits, ag__ceil_div(width, 2)) >= needed; n_halvings--)
        width = ag__device_pitch(traits, ag__ceil_div(width, 2));
    return width;
}

/* The CPU compiles a plan in milliseconds, so its passes are as wide as their tokens. The ANE has room for
 * few programs, so it gets four widths, and its head takes all of one or half. */
ag__plan_spec ag__packed_spec(const ag__plan_spec *limits, size_t n_columns, size_t n_selected) {
    const ag__device_traits *traits = &limits->traits;
    ag__plan_spec            spec   = *limits;
    spec.batch                      = 1;
    spec.is_packed = spec.is_weighted = true;
    if (traits->own_ports) {
        spec.seq        = halved_to_fit(traits, ag__device_pitch(traits, widest(limits)),
                                        ag__max(n_columns, n_selected), N_HALVINGS);
        spec.n_selected = halved_to_fit(traits, spec.seq, n_selected, limits->purpose == AG__TRAIN);
    } else {
        spec.seq =
            ag__device_pitch(traits, ag__min(ag__round_up(n_columns, CPU_COLUMN_ALIGN), widest(limits)));
        spec.n_selected = ag__round_up(n_selected, CPU_COLUMN_ALIGN);
    }
    return spec;
}

/* ---- Sharing examples out ---- */

static size_t shared_length(const ag__member *a, const ag__member *b) {
    size_t length = 0, most = a->is_long == b->is_long ? ag__min(a->example->length, b->example->length) : 0;
    while (length < most && a->ids[length] == b->ids[length])
        length++;
    return length;
}

static int compare_sizes(size_t a, size_t b) {
    return (a > b) - (a < b);
}

/* By pass, then as in a dictionary, which is the depth-first order of the tree of prefixes. */
static int compare_members(const void *first, const void *second) {
    const ag__member *a = first, *b = second;
    if (a->pass != b->pass) return compare_sizes(a->pass, b->pass);
    if (a->is_long != b->is_long) return a->is_long - b->is_long;
    size_t at = shared_length(a, b);
    if (at < a->example->length && at < b->example->length) return a->ids[at] - b->ids[at];
    int by_length = compare_sizes(a->example->length, b->example->length);
    return by_length ? by_length : compare_sizes(a->example->first, b->example->first);
}

static size_t count_selected(const ag__packer *p, const ag__member *member) {
    return p->examples->runs_every_token ? member->example->length : member->example->n_targets;
}

/* Some members in a dictionary's order, and the passes that they have opened so far. */
typedef struct group {
    ag__member *members;
    size_t      count, n_passes;
    size_t     *with_previous; /* for each member: the prefix that it shares with the one before */
    size_t     *columns, *selected, *shared; /* for each pass; `shared` is with the member in hand */
} group;

#define UNPLACED SIZE_MAX

/* The prefix that two members share is the least of those between them, so it only shrinks with the distance.
 */
static void find_shared(const group *g, size_t index, bool goes_up) {
    size_t length = SIZE_MAX;
    for (size_t i = index; length > 0 && (goes_up ? i + 1 < g->count : i > 0);) {
        length      = ag__min(length, g->with_previous[goes_up ? i + 1 : i]);
        i           = goes_up ? i + 1 : i - 1;
        size_t pass = g->members[i].pass;
        if (pass != UNPLACED) g->shared[pass] = ag__max(g->shared[pass], length);
    }
}

/* Of the passes with room for it, the member joins the first with which it shares most. */
static void place(const ag__packer *p, group *g, size_t index) {
    ag__member *member = &g->members[index];
    size_t      length = member->example->length, best = g->n_passes, limit = widest(&p->limits);
    size_t      n_selected = merges_targets(&p->limits) ? 0 : count_selected(p, member);
    memset(g->shared, 0, (g->n_passes + 1) * sizeof *g->shared);
    find_shared(g, index, false);
    find_shared(g, index, true);
    for (size_t pass = 0; pass < g->n_passes; pass++) {
        bool fits =
            g->columns[pass] + length - g->shared[pass] <= limit && g->selected[pass] + n_selected <= limit;
        if (fits && (best == g->n_passes || g->shared[pass] > g->shared[best])) best = pass;
    }
    if (best == g->n_passes) g->columns[best] = g->selected[best] = 0, g->n_passes++;
    g->columns[best] += length - g->shared[best];
    g->selected[best] += n_selected;
    member->pass = best;
}

static size_t longest_unplaced(const group *g) {
    size_t best = g->count;
    for (size_t i = 0; i < g->count; i++)
        if (g->members[i].pass == UNPLACED &&
            (best == g->count || g->members[i].example->length > g->members[best].example->length))
            best = i;
    return best;
}

/* First fit, longest first. */
static void pack_group(ag__packer *p, ag__member *members, size_t count) {
    size_t *room = p->scratch.items;
    group   g    = {members, count, 0, room, room + count, room + 2 * count, room + 3 * count};
    for (size_t i = 1; i < count; i++)
        g.with_previous[i] = shared_length(&members[i - 1], &members[i]);
    for (size_t i = 0; i < count; i++)
        place(p, &g, longest_unplaced(&g));
    for (size_t i = 0; i < count; i++)
        members[i].pass += p->n_passes;
    qsort(members, count, sizeof *members, compare_members);
    p->n_passes += g.n_passes;
}

static ag_status pack(ag__packer *p) {
    size_t count = p->members.count;
    if (!ag__grow(&p->scratch.items, &p->scratch.capacity, 4 * ag__min(count, GROUP_MEMBERS) + 1,
                  sizeof(size_t)))
        return AG__NO_MEMORY();
    qsort(p->members.items, count, sizeof(ag__member), compare_members);
    for (size_t first = 0; first < count; first += GROUP_MEMBERS)
        pack_group(p, p->members.items + first, ag__min(GROUP_MEMBERS, count - first));
    return AG_OK;
}

/* Neighbours of one length go together. */
static void batch_in_order(ag__packer *p) {
    for (size_t i = 0, n_rows = 0; i < p->members.count; i++) {
        ag__member *member = &p->members.items[i];
        size_t      length = member->example->length;
        bool        joins  = i && length == member[-1].example->length && n_rows < p->limits.batch &&
                     (n_rows + 1) * length <= widest(&p->limits);
        n_rows       = joins ? n_rows + 1 : 1;
        member->pass = joins ? p->n_passes - 1 : p->n_passes++;
    }
}

static void note_mixing(ag__runtime *runtime) {
    if (runtime->has_noted_mixing) return;
    ag__notice(
        &runtime->device->log,
        "node \"%s\" mixes tokens in its own way, so examples are not packed: each runs at its full length",
        runtime->graph->token_use.mixing_node->type.name);
    runtime->has_noted_mixing = true;
}

ag_status ag__packer_start(ag__packer *p, ag__runtime *runtime, const ag__examples *examples, size_t first,
                           const ag__plan_spec *limits) {
    size_t switch_length = ag__rope_switch_length(runtime->graph);
    bool   are_full      = true;
    p->runtime           = runtime;
    p->examples          = examples;
    p->limits            = *limits;
    p->limits.traits     = runtime->device->traits;
    p->n_passes = p->n_laid_out = p->end_member = p->members.count = 0;
    if (!ag__grow(&p->places.items, &p->places.capacity, examples->ids.count + 1, sizeof(ag__token_place)))
        return AG__NO_MEMORY();
    for (const ag__example *e = examples->list.items + first; e < examples->list.items + examples->list.count;
         e++) {
        if (e->length == 0) continue;
        if (e->length > widest(limits))
            return AG__FAIL(AG_ERR_INVALID,
                            "an example has %zu tokens, and a pass holds only batch x seq = %zu", e->length,
                            widest(limits));
        ag__member *member = AG__PUSH(&p->members);
        if (!member) return AG__NO_MEMORY();
        *member = (ag__member){e, examples->ids.items + e->first,
                               switch_length && e->whole_length > switch_length, UNPLACED};
        are_full &= e->length == limits->seq && e->n_targets == e->length;
    }
    p->is_packed = !are_full && !runtime->graph->token_use.mixing_node;
    if (p->is_packed) return pack(p);
    if (!are_full) note_mixing(runtime);
    batch_in_order(p);
    return AG_OK;
}

/* ---- Laying a pass out ---- */

static void put_token(ag__packer *p, const ag__member *member, size_t position, size_t column) {
    p->columns.tokens[column]                      = member->ids[position];
    p->columns.lengths[column]                     = (int32_t)member->example->whole_length;
    p->columns.layout[AG__LAYOUT_POSITION][column] = (int32_t)position;
}

static void put_target(ag__packer *p, size_t token) {
    ag__token_place place = p->places.items[token];
    if (place.selected < 0) return;
    p->columns.selected[place.selected] = place.column;
    p->columns.targets[place.selected]  = p->examples->tokens.items[token].target;
    p->columns.weights[place.selected] += p->examples->tokens.items[token].weight;
}

/* Where compiling is dear, a short last pass is filled up with empty rows, so that one plan serves all. */
static ag_status lay_out_rows(ag__packer *p) {
    const ag__member *members = p->members.items + p->first_member;
    size_t            n_rows  = p->end_member - p->first_member;
    p->spec                   = p->limits;
    p->spec.seq               = members->example->length;
    if (!p->limits.traits.own_ports || p->runtime->graph->token_use.mixing_node) p->spec.batch = n_rows;
    size_t stride = ag__padded_seq(p->runtime->graph, &p->spec), width = p->spec.batch * stride;
    AG__TRY(ag__columns_reset(&p->columns, width, width));
    for (size_t row = 0; row < n_rows; row++)
        for (size_t i = 0, token = members[row].example->first; i < p->spec.seq; i++, token++) {
            int32_t column         = (int32_t)(row * stride + i);
            p->places.items[token] = (ag__token_place){column, column};
            p->spec.is_weighted |= p->examples->tokens.items[token].weight != 1;
            put_token(p, &members[row], i, (size_t)column);
            put_target(p, token);
        }
    return AG_OK;
}

/* Gives each token its column and its place among the selected. It takes those of the member before it, as
 * far as the two agree. */
static void find_places(ag__packer *p, size_t *n_columns, size_t *n_selected) {
    const ag__token *tokens = p->examples->tokens.items;
    for (size_t m = p->first_member; m < p->end_member; m++) {
        const ag__member *member = &p->members.items[m];
        size_t            shared = m > p->first_member ? shared_length(member - 1, member) : 0;
        for (size_t i = 0, token = member->example->first; i < member->example->length; i++, token++) {
            size_t          twin = i < shared ? member[-1].example->first + i : token;
            ag__token_place place =
                i < shared ? p->places.items[twin] : (ag__token_place){(int32_t)(*n_columns)++, -1};
            bool is_merged =
                i < shared && merges_targets(&p->limits) && tokens[twin].target == tokens[token].target;
            bool is_selected = tokens[token].target != AG_NO_TARGET || p->examples->runs_every_token;
            if (!is_merged) place.selected = is_selected ? (int32_t)(*n_selected)++ : -1;
            if (i >= shared) p->n_visible_pairs += (double)i + 1;
            p->places.items[token] = place;
        }
    }
}

static ag_status lay_out_packed(ag__packer *p) {
    size_t n_columns = 0, n_selected = 0;
    p->n_visible_pairs = 0;
    find_places(p, &n_columns, &n_selected);
    p->spec = ag__packed_spec(&p->limits, n_columns, n_selected);
    AG__TRY(ag__columns_reset(&p->columns, p->spec.seq, p->spec.n_selected));
    int32_t *ends = p->columns.layout[AG__LAYOUT_END];
    for (const ag__member *member = p->members.items + p->first_member;
         member < p->members.items + p->end_member; member++) {
        const ag__token_place *places = p->places.items + member->example->first;
        int32_t                end    = places[member->example->length - 1].column + 1;
        for (size_t i = 0; i < member->example->length; i++) {
            put_token(p, member, i, (size_t)places[i].column);
            put_target(p, member->example->first + i);
            if (ends[places[i].column] < end) ends[places[i].column] = end;
        }
    }
    return AG_OK;
}

ag_status ag__packer_lay_out_next(ag__packer *p) {
    p->first_member = p->end_member;
    while (p->end_member < p->members.count && p->members.items[p->end_member].pass == p->n_laid_out)
        p->end_member++;
    p->n_laid_out++;
    return p->is_packed ? lay_out_packed(p) : lay_out_rows(p);
}

ag_status ag__packer_feed_next(ag__packer *p, ag__executable *exe, double loss_scale) {
    AG__TRY(ag__packer_lay_out_next(p));
    AG__TRY(ag__executable_select(exe, p->spec));
    ag__feed_columns(exe, &p->columns, loss_scale);
    return AG_OK;
}

double ag__packer_flops(const ag__packer *p, const ag__executable *exe) {
    const ag__plan *plan = exe->bound.plan;
    if (!p->is_packed) return plan->flops;
    double width = (double)p->spec.seq, n_causal_pairs = width * (width + 1) / 2;
    return plan->flops - plan->attention_flops * (1 - p->n_visible_pairs / n_causal_pairs);
}

void ag__packer_free(ag__packer *p) {
    free(p->members.items);
    free(p->scratch.items);
    free(p->columns.memory.items);
    free(p->places.items);
}
