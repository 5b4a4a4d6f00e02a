/* A recursive-descent parser of MIL text; docs/mil.md has the grammar.
 *
 * The first error is sticky, and from then on every token is the end of the text, so each loop ends.
 * A function that returns a piece of the tree gives NULL only after an error. */
#include "mil/syntax.h"

#include "base/random.h"
#include "base/string.h"
#include "mil/lexer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

/* The variables of the function being read: an open hash table, at most half full. */
typedef struct scope {
    struct slot {
        const ag__mil_decl *decl;
    } * slots;
    size_t capacity; /* 0 or a power of two */
} scope;

typedef struct parser {
    ag__lexer  lexer;
    ag__token  token, ahead;
    size_t     n_tokens, depth;
    ag__arena *arena;
    scope      scope;
    ag_status  status;
} parser;

/* ---- Tokens and errors ---- */

static void stop(parser *p, ag_status status) {
    p->status     = status;
    p->token.kind = p->ahead.kind = AG__TOKEN_END;
}

static void fail(parser *p, const char *format, ...) AG__PRINTF(2);
static void fail(parser *p, const char *format, ...) {
    if (p->status != AG_OK) return;
    char    cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    stop(p, AG__FAIL(AG_ERR_FILE, "line %zu, column %zu: %s", p->token.line, p->token.column, cause));
}

static void fail_expecting(parser *p, const char *wanted) {
    const ag__token *token = &p->token;
    if (token->kind == AG__TOKEN_END)
        fail(p, "expected %s, but the text ends", wanted);
    else if (token->kind == AG__TOKEN_OPEN_STRING)
        fail(p, "the string has no closing quote");
    else if (token->kind == AG__TOKEN_STRAY && (*token->text == '/' || *token->text == '#'))
        fail(p, "expected %s, found '%c'; MIL has no comments", wanted, *token->text);
    else if ((unsigned char)*token->text < ' ' || (unsigned char)*token->text > '~')
        fail(p, "expected %s, found the byte 0x%02x; outside strings, MIL is ASCII text", wanted,
             (unsigned char)*token->text);
    else
        fail(p, "expected %s, found '%.*s'", wanted, (int)ag__min(token->length, 40), token->text);
}

static void advance(parser *p) {
    if (p->status != AG_OK) return;
    p->token = p->ahead;
    p->ahead = ag__lexer_next(&p->lexer);
    if (++p->n_tokens > AG__MIL_MAX_TOKENS)
        fail(p, "the text has more than %d tokens; keep large tensors in a blob file", AG__MIL_MAX_TOKENS);
    bool is_word = p->token.kind == AG__TOKEN_NAME || p->token.kind == AG__TOKEN_NUMBER;
    if (is_word && p->token.length > AG__MIL_MAX_TOKEN_BYTES)
        fail(p, "a name or number is longer than %d bytes", AG__MIL_MAX_TOKEN_BYTES);
}

static bool accept(parser *p, int kind) {
    if (p->token.kind != kind) return false;
    advance(p);
    return true;
}

static void expect(parser *p, int kind) {
    const char quoted[] = {'\'', (char)kind, '\'', 0};
    if (!accept(p, kind)) fail_expecting(p, kind == AG__TOKEN_ARROW ? "'->'" : quoted);
}

static bool at_word(const parser *p, const char *word) {
    return p->token.kind == AG__TOKEN_NAME && p->token.length == strlen(word) &&
           memcmp(p->token.text, word, p->token.length) == 0;
}

static void expect_word(parser *p, const char *word) {
    char quoted[24];
    snprintf(quoted, sizeof quoted, "'%s'", word);
    if (!at_word(p, word)) fail_expecting(p, quoted);
    advance(p);
}

/* Bounds the recursion, here and in whatever walks the tree. */
static void open_bracket(parser *p, int kind) {
    if (++p->depth > AG__MIL_MAX_DEPTH) fail(p, "brackets nest deeper than %d", AG__MIL_MAX_DEPTH);
    expect(p, kind);
}

static void close_bracket(parser *p, int kind) {
    p->depth--;
    expect(p, kind);
}

/* ---- Memory ---- */

static void *checked(parser *p, void *memory) {
    if (!memory && p->status == AG_OK) stop(p, AG__NO_MEMORY());
    return memory;
}

static void *make(parser *p, size_t size_bytes) {
    return p->status == AG_OK ? checked(p, ag__arena_alloc(p->arena, 1, size_bytes)) : NULL;
}

/* Takes a token of this kind and gives its text, or "" after an error. */
static const char *take(parser *p, int kind, const char *wanted) {
    if (p->token.kind != kind) fail_expecting(p, wanted);
    if (p->status != AG_OK) return "";
    size_t      quote = kind == AG__TOKEN_STRING;
    const char *text =
        checked(p, ag__arena_string(p->arena, p->token.text + quote, p->token.length - 2 * quote));
    advance(p);
    return text ? text : "";
}

/* ---- Variables ---- */

static struct slot *slot_of(const scope *names, const char *name) {
    size_t at = ag__hash_bytes(0, name, strlen(name));
    for (;; at++) {
        struct slot *slot = &names->slots[at & (names->capacity - 1)];
        if (!slot->decl || strcmp(slot->decl->name, name) == 0) return slot;
    }
}

static const ag__mil_decl *look_up(const parser *p, const char *name) {
    return p->scope.capacity ? slot_of(&p->scope, name)->decl : NULL;
}

static bool enlarge_scope(parser *p) {
    scope larger = {.capacity = ag__max(16, 2 * p->scope.capacity)};
    larger.slots = checked(p, calloc(larger.capacity, sizeof *larger.slots));
    if (!larger.slots) return false;
    for (size_t i = 0; i < p->scope.capacity; i++)
        if (p->scope.slots[i].decl) *slot_of(&larger, p->scope.slots[i].decl->name) = p->scope.slots[i];
    free(p->scope.slots);
    p->scope = larger;
    return true;
}

static void define(parser *p, ag__mil_function *function, ag__mil_decl *decls) {
    for (ag__mil_decl *decl = decls; decl; decl = decl->next) {
        if (2 * function->n_decls >= p->scope.capacity && !enlarge_scope(p)) return;
        struct slot *slot = slot_of(&p->scope, decl->name);
        decl->index       = function->n_decls++;
        decl->repeated    = slot->decl != NULL;
        slot->decl        = decl;
    }
}

/* ---- Types ---- */

static ag__mil_type *parse_type(parser *p);

static size_t parse_extent(parser *p) {
    if (accept(p, '?')) return AG__MIL_UNKNOWN_EXTENT;
    size_t extent = 0;
    bool   whole  = p->token.kind == AG__TOKEN_NUMBER;
    for (size_t i = 0; whole && i < p->token.length; i++) {
        whole  = p->token.text[i] >= '0' && p->token.text[i] <= '9';
        extent = ag__size_add(ag__size_mul(extent, 10), (size_t)(p->token.text[i] - '0'));
    }
    if (!whole) fail_expecting(p, "an extent");
    if (extent > PTRDIFF_MAX) fail(p, "the extent is too large");
    advance(p);
    return extent;
}

static void set_extents(parser *p, ag__mil_type *type, const size_t *extents, size_t rank) {
    size_t *dim = make(p, rank * sizeof *dim);
    if (!dim) return;
    type->dim  = memcpy(dim, extents, rank * sizeof *dim);
    type->rank = rank;
}

/* ", [a, b, ...]", or ", key=[a, b, ...]". Returns their number. */
static size_t parse_extents(parser *p, const char *key, size_t extents[AG__MIL_MAX_RANK]) {
    size_t rank = 0;
    expect(p, ',');
    if (key) {
        expect_word(p, key);
        expect(p, '=');
    }
    expect(p, '[');
    for (bool more = p->token.kind != ']'; more && rank < AG__MIL_MAX_RANK; more = accept(p, ','))
        extents[rank++] = parse_extent(p);
    if (rank == AG__MIL_MAX_RANK && p->token.kind == AG__TOKEN_NUMBER)
        fail(p, "a tensor has more than %d axes", AG__MIL_MAX_RANK);
    expect(p, ']');
    return rank;
}

static void parse_tensor_type(parser *p, ag__mil_type *type) {
    size_t extents[AG__MIL_MAX_RANK];
    expect(p, '<');
    type->name  = take(p, AG__TOKEN_NAME, "an element type");
    size_t rank = parse_extents(p, NULL, extents);
    expect(p, '>');
    set_extents(p, type, extents, rank);
}

/* Takes a tensor_buffer that has strides and is not interleaved. Any other is left unread. */
static bool accept_buffer_type(parser *p, ag__mil_type *type) {
    size_t extents[AG__MIL_MAX_RANK], strides[AG__MIL_MAX_RANK], factors[AG__MIL_MAX_RANK];
    parser trial = *p;
    expect(&trial, '<');
    const char *element = take(&trial, AG__TOKEN_NAME, "an element type");
    size_t      rank    = parse_extents(&trial, "shape", extents);
    bool        fits    = rank > 0 && parse_extents(&trial, "strides", strides) == rank &&
                parse_extents(&trial, "interleave_factors", factors) == rank && accept(&trial, '>');
    for (size_t axis = 0; fits && axis < rank; axis++)
        fits = factors[axis] == 1;
    if (trial.status == AG_ERR_MEMORY) stop(p, AG_ERR_MEMORY);
    if (!fits || trial.status != AG_OK) return false;
    *p         = trial;
    type->name = element;
    set_extents(p, type, strides, rank);
    type->stride = type->dim;
    set_extents(p, type, extents, rank);
    return true;
}

static void parse_container_type(parser *p, ag__mil_type *type) {
    type->kind = AG__MIL_CONTAINER;
    open_bracket(p, '<');
    ag__mil_type *last = type->first = parse_type(p);
    if (strcmp(type->name, "list") == 0) {
        expect(p, ',');
        size_t length = parse_extent(p);
        set_extents(p, type, &length, 1);
    } else if (last && strcmp(type->name, "dict") == 0) {
        expect(p, ',');
        last->next = parse_type(p);
    } else if (strcmp(type->name, "tuple") == 0) {
        while (last && accept(p, ','))
            last = last->next = parse_type(p);
    }
    close_bracket(p, '>');
}

static bool is_word_token(const ag__token *token) {
    return token->kind == AG__TOKEN_NAME || token->kind == AG__TOKEN_NUMBER;
}

/* Keeps the tokens up to the matching '>', spaced in one way. */
static void parse_opaque_type(parser *p, ag__mil_type *type) {
    type->kind = AG__MIL_OPAQUE;
    if (p->token.kind != '<') return;
    ag__string text   = {0};
    size_t     n_open = 0;
    ag__string_printf(&text, "%s", type->name);
    do {
        int kind = p->token.kind;
        if (kind == AG__TOKEN_END || kind == AG__TOKEN_STRAY || kind == AG__TOKEN_OPEN_STRING ||
            kind == ';') {
            fail_expecting(p, "'>'");
            break;
        }
        if (kind == '<') n_open++;
        if (kind == '>') n_open--;
        ag__string_append(&text, p->token.text, p->token.length);
        if (kind == ',' || kind == AG__TOKEN_NUMBER || kind == AG__TOKEN_NAME) {
            bool would_merge = is_word_token(&p->ahead) || p->ahead.kind == AG__TOKEN_ARROW ||
                               (kind == AG__TOKEN_NUMBER && p->token.text[p->token.length - 1] == '-');
            if (kind == ',' || would_merge) ag__string_append(&text, " ", 1);
        }
        advance(p);
    } while (n_open > 0);
    type->name = checked(p, text.failed ? NULL : ag__arena_string(p->arena, text.data, text.length));
    free(text.data);
}

static ag__mil_type *parse_type(parser *p) {
    ag__mil_type *type = make(p, sizeof *type);
    if (!type) return NULL;
    bool is_tensor = at_word(p, "tensor");
    bool is_buffer = at_word(p, "tensor_buffer");
    bool is_container =
        at_word(p, "state") || at_word(p, "list") || at_word(p, "dict") || at_word(p, "tuple");
    type->name = take(p, AG__TOKEN_NAME, "a type");
    if (is_tensor)
        parse_tensor_type(p, type);
    else if (is_container)
        parse_container_type(p, type);
    else if (is_buffer ? !accept_buffer_type(p, type) : !ag__mil_element_named(type->name))
        parse_opaque_type(p, type);
    return type;
}

/* ---- Values ---- */

typedef ag__mil_node *(*item_parser)(parser *p);

static ag__mil_node *make_node(parser *p, ag__mil_node_kind kind) {
    ag__mil_node *node = make(p, sizeof *node);
    if (node) node->kind = kind;
    return node;
}

/* Comma-separated items between two brackets. */
static ag__mil_node *parse_list(parser *p, const char *brackets, item_parser parse_item) {
    open_bracket(p, brackets[0]);
    ag__mil_node *first = p->token.kind == brackets[1] ? NULL : parse_item(p);
    for (ag__mil_node *last = first; last && accept(p, ',');)
        last = last->next = parse_item(p);
    close_bracket(p, brackets[1]);
    return first;
}

static ag__mil_node *parse_group(parser *p, ag__mil_node_kind kind, const char *brackets,
                                 item_parser parse_item) {
    ag__mil_node *node = make_node(p, kind);
    if (node) node->first = parse_list(p, brackets, parse_item);
    return node;
}

static ag__mil_node *parse_leaf(parser *p, ag__mil_node_kind kind) {
    ag__mil_node *node = make_node(p, kind);
    if (node) node->text = take(p, p->token.kind, "a value");
    return node;
}

static ag__mil_node *parse_name(parser *p) {
    ag__mil_node *node = make_node(p, AG__MIL_NAME);
    if (!node) return NULL;
    node->text = take(p, AG__TOKEN_NAME, "a variable's name");
    node->decl = look_up(p, node->text);
    return node;
}

static ag__mil_node *parse_keyed(parser *p);

static ag__mil_node *parse_payload(parser *p) {
    double number;
    switch (p->token.kind) {
    case '[': return parse_group(p, AG__MIL_BRACKETS, "[]", parse_payload);
    case '(': return parse_group(p, AG__MIL_PARENS, "()", parse_payload);
    case '{': return parse_group(p, AG__MIL_BRACES, "{}", parse_payload);
    case AG__TOKEN_STRING: return parse_leaf(p, AG__MIL_STRING);
    default: break;
    }
    if (at_word(p, "true") || at_word(p, "false")) return parse_leaf(p, AG__MIL_BOOL);
    if (at_word(p, "BLOBFILE")) {
        advance(p);
        return parse_group(p, AG__MIL_BLOB, "()", parse_keyed);
    }
    if (is_word_token(&p->token) && ag__mil_number_value(p->token.text, p->token.length, &number))
        return parse_leaf(p, AG__MIL_NUMBER);
    fail_expecting(p, "a value");
    return NULL;
}

static ag__mil_node *parse_typed_value(parser *p) {
    ag__mil_node *node = make_node(p, AG__MIL_VALUE);
    if (!node) return NULL;
    node->type = parse_type(p);
    open_bracket(p, '(');
    node->first = parse_payload(p);
    close_bracket(p, ')');
    return node;
}

/* An untyped literal is no operand in MIL. It is let through so that the checker can name the rule. */
static ag__mil_node *parse_operand(parser *p) {
    if (p->token.kind == '(') return parse_group(p, AG__MIL_PARENS, "()", parse_operand);
    if (p->token.kind != AG__TOKEN_NAME || (at_word(p, "BLOBFILE") && p->ahead.kind == '('))
        return parse_payload(p);
    if (p->ahead.kind == '(' || p->ahead.kind == '<') return parse_typed_value(p);
    bool          is_flag = at_word(p, "true") || at_word(p, "false");
    ag__mil_node *node    = parse_name(p);
    if (node && is_flag && !node->decl) node->kind = AG__MIL_BOOL;
    return node;
}

static ag__mil_node *parse_keyed(parser *p) {
    const char *key = take(p, AG__TOKEN_NAME, "an argument's name");
    expect(p, '=');
    ag__mil_node *node = parse_operand(p);
    if (node) node->key = key;
    return node;
}

static ag__mil_node *parse_attributes(parser *p) {
    return p->token.kind == '[' ? parse_list(p, "[]", parse_keyed) : NULL;
}

/* ---- Statements, functions and the program ---- */

static ag__mil_decl *parse_decls(parser *p, const ag__mil_statement *statement) {
    ag__mil_decl *first = NULL, **tail = &first;
    do {
        ag__mil_decl *decl = make(p, sizeof *decl);
        if (!decl) break;
        decl->statement = statement;
        decl->line      = p->token.line;
        decl->type      = parse_type(p);
        decl->name      = take(p, AG__TOKEN_NAME, "a variable's name");
        *tail           = decl;
        tail            = &decl->next;
    } while (accept(p, ','));
    return first;
}

static ag__mil_statement *parse_statement(parser *p, ag__mil_function *function) {
    ag__mil_statement *statement = make(p, sizeof *statement);
    if (!statement) return NULL;
    statement->line = p->token.line;
    if (p->ahead.kind != '(') {
        statement->results = parse_decls(p, statement);
        expect(p, '=');
    }
    statement->op = take(p, AG__TOKEN_NAME, "an op's name");
    if (accept(p, '<')) {
        statement->opset = take(p, AG__TOKEN_NAME, "an opset such as ios17");
        expect(p, '>');
    }
    statement->arguments  = parse_list(p, "()", parse_keyed);
    statement->attributes = parse_attributes(p);
    expect(p, ';');
    define(p, function, statement->results);
    return statement;
}

static void parse_signature(parser *p, ag__mil_function *function) {
    function->line = p->token.line;
    expect_word(p, "func");
    function->name = take(p, AG__TOKEN_NAME, "a function's name");
    expect(p, '<');
    function->opset = take(p, AG__TOKEN_NAME, "an opset such as ios18");
    expect(p, '>');
    expect(p, '(');
    if (p->token.kind != ')') function->inputs = parse_decls(p, NULL);
    expect(p, ')');
    function->attributes = parse_attributes(p);
    define(p, function, function->inputs);
}

static ag__mil_function *parse_function(parser *p) {
    ag__mil_function *function = make(p, sizeof *function);
    if (!function) return NULL;
    parse_signature(p, function);
    expect(p, '{');
    ag__mil_statement **tail = &function->statements;
    while (p->token.kind == AG__TOKEN_NAME && (*tail = parse_statement(p, function)))
        tail = &(*tail)->next;
    if (!accept(p, '}')) fail_expecting(p, "a statement or '}'");
    function->outputs_line = p->token.line;
    expect(p, AG__TOKEN_ARROW);
    function->outputs = parse_list(p, "()", parse_name);
    if (!function->outputs) fail(p, "function %s returns nothing", function->name);
    expect(p, ';');
    free(p->scope.slots);
    p->scope = (scope){0};
    return function;
}

static void parse_program(parser *p, ag__mil_program *program) {
    expect_word(p, "program");
    expect(p, '(');
    program->version = take(p, AG__TOKEN_NUMBER, "a version such as 1.3");
    expect(p, ')');
    program->attributes = parse_attributes(p);
    expect(p, '{');
    ag__mil_function *last = program->functions = parse_function(p);
    while (last && p->token.kind == AG__TOKEN_NAME)
        last = last->next = parse_function(p);
    expect(p, '}');
    if (p->token.kind != AG__TOKEN_END) fail_expecting(p, "the end of the text");
}

ag_status ag__mil_parse(const char *text, size_t length, ag__mil_program **out) {
    *out = NULL;
    if (length > AG__MIL_MAX_TEXT_BYTES)
        return AG__FAIL(AG_ERR_FILE, "the text is longer than %d MB", AG__MIL_MAX_TEXT_BYTES >> 20);
    ag__mil_program *program = calloc(1, sizeof *program);
    if (!program) return AG__NO_MEMORY();

    parser p = {.lexer = ag__lexer_start(text, length), .arena = &program->arena};
    p.ahead  = ag__lexer_next(&p.lexer);
    advance(&p);
    parse_program(&p, program);
    if (p.status == AG_OK)
        *out = program;
    else
        ag__mil_program_destroy(program);
    return p.status;
}

void ag__mil_program_destroy(ag__mil_program *program) {
    if (!program) return;
    ag__arena_free(&program->arena);
    free(program);
}
