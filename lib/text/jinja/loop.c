/* The "for" statement and its variable "loop". */
#include "text/jinja/render.h"

/* As in Jinja, "for x in items if condition" tests an item only when it is needed, since the body may change
 * what the condition reads. */
typedef struct ag__jinja_loop {
    const ag__syntax *statement;
    ag__variables    *test_scope;
    ag__value         all, taken; /* lists; with no condition, they are the same */
    size_t            n_tested, index;
    ag__value         last_changed; /* the arguments of the last loop.changed(), or undefined */
} loop;

/* Tests items until `wanted` are taken or none is left, and returns how many are taken. */
static size_t take(ag__jinja *jinja, loop *l, size_t wanted) {
    while (l->taken.count < wanted && l->n_tested < l->all.count && jinja->status == AG_OK) {
        ag__value item = l->all.items[l->n_tested++];
        ag__jinja_assign(jinja, l->test_scope, l->statement->a, item);
        if (ag__value_is_true(ag__jinja_evaluate(jinja, l->test_scope, l->statement->c)))
            l->taken.items[l->taken.count++] = item;
    }
    return l->taken.count;
}

ag__flow ag__jinja_run_loop(ag__jinja *jinja, ag__variables *scope, const ag__syntax *statement) {
    ag__value      all   = ag__value_items(jinja, ag__jinja_evaluate(jinja, scope, statement->b));
    ag__variables *inner = ag__variables_make(jinja, scope);
    loop          *l     = ag__jinja_allocate(jinja, 1, sizeof *l);
    if (!l || !inner) return AG__FLOW_NEXT;
    *l = (loop){statement, .all = all, .taken = all, .n_tested = all.count};
    if (statement->c) {
        l->test_scope  = ag__variables_make(jinja, scope);
        l->taken       = ag__value_collection(jinja, AG__VALUE_LIST, all.count);
        l->taken.count = l->n_tested = 0;
    }
    bool has_finished_body = false; /* in Jinja, "else" runs unless the body has once run to its end */
    for (size_t i = 0; i < take(jinja, l, i + 1) && jinja->status == AG_OK; i++) {
        l->index          = i;
        inner->dict.count = 0;
        ag__jinja_assign(jinja, inner, statement->a, l->taken.items[i]);
        ag__variables_set(jinja, inner, ag__span_of("loop"), (ag__value){AG__VALUE_LOOP, .loop = l});
        ag__flow flow = ag__jinja_run(jinja, inner, statement->body);
        has_finished_body |= flow == AG__FLOW_NEXT;
        if (flow == AG__FLOW_BREAK) break;
    }
    if (has_finished_body || !statement->list) return AG__FLOW_NEXT;
    return ag__jinja_run(jinja, ag__variables_make(jinja, scope), statement->list);
}

static ag__value cycle(const ag__builtin_call *call) {
    ag__value choices = call->given.positional;
    if (choices.count == 0) return ag__jinja_fail(call->jinja, "\"cycle\" needs an argument");
    return choices.items[call->self.loop->index % choices.count];
}

static ag__value changed(const ag__builtin_call *call) {
    bool is_same = ag__value_equal(call->jinja, call->self.loop->last_changed, call->given.positional);
    call->self.loop->last_changed = call->given.positional;
    return ag__value_boolean(!is_same);
}

const ag__builtin ag__loop_methods[] = {{"cycle", cycle, "*", 0}, {"changed", changed, "*", 0}, {0}};

ag__value ag__jinja_loop_attribute(ag__jinja *jinja, ag__value value, ag__span name) {
    loop     *l       = value.loop;
    size_t    index   = l->index;
    ag__value missing = {AG__VALUE_UNDEFINED, .text = name};
    if (ag__span_is(name, "index0")) return ag__value_integer((int64_t)index);
    if (ag__span_is(name, "index")) return ag__value_integer((int64_t)index + 1);
    if (ag__span_is(name, "first")) return ag__value_boolean(index == 0);
    if (ag__span_is(name, "last")) return ag__value_boolean(take(jinja, l, index + 2) == index + 1);
    if (ag__span_is(name, "previtem")) return index > 0 ? l->taken.items[index - 1] : missing;
    if (ag__span_is(name, "nextitem"))
        return take(jinja, l, index + 2) > index + 1 ? l->taken.items[index + 1] : missing;
    if (ag__span_is(name, "length")) return ag__value_integer((int64_t)take(jinja, l, SIZE_MAX));
    if (ag__span_is(name, "revindex")) return ag__value_integer((int64_t)(take(jinja, l, SIZE_MAX) - index));
    if (ag__span_is(name, "revindex0"))
        return ag__value_integer((int64_t)(take(jinja, l, SIZE_MAX) - index) - 1);
    if (ag__span_is(name, "depth")) return ag__value_integer(1);
    return ag__span_is(name, "depth0") ? ag__value_integer(0) : missing;
}
