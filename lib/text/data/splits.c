/* Decides what each file of a folder is for. A folder may be a data set, with splits, a README and metadata,
 * or it may be notes, all of which are text to train on. docs/data.md states the rules. */
#include "text/data/corpus.h"

#include <ctype.h>
#include <strings.h>

static const char *const split_names[] = {"", "train", "validation", "test"};

/* ---- Names. ---- */

static const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* The path within the folder that the user gave. */
static const char *relative_name(const ag__data_file *file) {
    const char *name = file->folder_length > 0 ? file->path + file->folder_length : base_name(file->path);
    return name + (name[0] == '/');
}

static bool is_word(ag__span span, const char *word) {
    return strlen(word) == span.length && strncasecmp(span.data, word, span.length) == 0;
}

static ag__split split_of_word(ag__span word) {
    static const struct {
        const char *word;
        ag__split   split;
    } words[] = {{"train", AG__TRAIN_SPLIT},      {"training", AG__TRAIN_SPLIT},
                 {"valid", AG__VALIDATION_SPLIT}, {"validation", AG__VALIDATION_SPLIT},
                 {"val", AG__VALIDATION_SPLIT},   {"dev", AG__VALIDATION_SPLIT},
                 {"test", AG__TEST_SPLIT},        {"testing", AG__TEST_SPLIT}};
    for (size_t i = 0; i < AG__COUNT(words); i++)
        if (is_word(word, words[i].word)) return words[i].split;
    return AG__NO_SPLIT;
}

/* The next run of letters before `end`, or an empty span. */
static ag__span next_word(const char **at, const char *end) {
    while (*at < end && !isalpha((unsigned char)**at) && (unsigned char)**at < 0x80)
        ++*at;
    const char *start = *at;
    while (*at < end && (isalpha((unsigned char)**at) || (unsigned char)**at >= 0x80))
        ++*at;
    return (ag__span){start, (size_t)(*at - start)};
}

static bool is_prose(const ag__data_file *file) {
    return file->kind == AG__TEXT_FILE && !file->problem;
}

/* An exact name, such as test.jsonl or test-00001-of-00004.jsonl, is always that split. A name that only
 * has the word in it, such as chats_test.jsonl, is one where there is a train split too. */
typedef struct named_split {
    ag__split split;
    bool      is_exact;
} named_split;

static named_split split_of_name(const ag__data_file *file) {
    const char *name = relative_name(file), *base = base_name(name), *end = base + strlen(base);
    bool        is_text = file->kind == AG__TEXT_FILE;
    if (file->is_document ||
        (is_text && strchr(base, '.') && !ag__has_extension(base, ".txt.text.raw.tokens")))
        return (named_split){0};

    named_split found    = {0};
    size_t      n_others = 0, n_after = 0;
    for (const char *at = base; at < end;) {
        ag__span  word  = next_word(&at, end);
        ag__split split = split_of_word(word);
        if (split > found.split) found.split = split; /* "train_test" must not be trained on */
        bool is_extension = word.data > base && word.data[-1] == '.' && (found.split || at == end);
        bool is_other     = !split && word.length > 0 && !is_extension && !is_word(word, "of");
        n_others += is_other;
        n_after = split ? 0 : n_after + is_other;
    }
    found.is_exact = n_others == 0;
    if (found.split && (!is_text || n_after == 0)) return found;

    found = (named_split){.is_exact = !is_text};
    for (const char *at = name, *slash; (slash = strchr(at, '/')); at = slash + 1) {
        ag__split split = split_of_word((ag__span){at, (size_t)(slash - at)});
        if (split) found.split = split;
    }
    return found;
}

static bool is_metadata(const ag__data_file *file) {
    static const char *const stems[] = {"readme",       "license",  "licence",      "copying",
                                        "notice",       "citation", "changelog",    "dataset_card",
                                        "metadata",     "meta",     "dataset_info", "dataset_infos",
                                        "dataset_dict", "state",    "croissant"};
    const char              *base    = base_name(file->path);
    ag__span                 stem    = {base, strcspn(base, ".-")};
    if (file->is_dataset_card || strncasecmp(base, "readme", strlen("readme")) == 0) return true;
    for (size_t i = 0; i < AG__COUNT(stems); i++)
        if (is_word(stem, stems[i])) return file->kind == AG__TEXT_FILE || file->no_layout;
    return false;
}

/* ---- What is no data. ---- */

typedef struct census {
    size_t n_prose;   /* text that is no README or the like */
    size_t n_rows;    /* files of rows that can be read */
    size_t n_unknown; /* JSON and tables that cannot */
    size_t n_tokens;
    bool   has_card;
} census;

static census count_files(const ag__file_group *group) {
    census c = {0};
    EACH_FILE (file, group) {
        c.has_card |= file->is_dataset_card;
        if (is_metadata(file)) continue;
        if (file->kind == AG__TEXT_FILE)
            c.n_prose += !file->problem;
        else if (file->kind == AG__TOKEN_FILE)
            c.n_tokens++;
        else if (file->problem || file->no_layout)
            c.n_unknown++;
        else
            c.n_rows++;
    }
    return c;
}

/* Beside text or rows, a token file is most likely a copy of them, and a .bin file anything at all. */
static void skip_token_files(const ag__file_group *group, const census *c) {
    EACH_FILE (file, group)
        if (file->kind == AG__TOKEN_FILE && c->n_prose + c->n_rows > 0)
            ag__group_skip(group, file, "a binary file among text; name it to read it as tokens");
}

static bool is_usable(const ag__data_file *file) {
    return !file->problem && (!file->no_layout || file->kind == AG__TEXT_FILE);
}

/* A file that was converted stays beside its copy. */
static void skip_converted_files(const ag__file_group *group) {
    bool has_rows[AG__TEST_SPLIT + 1] = {0};
    EACH_FILE (file, group)
        has_rows[split_of_name(file).split] |= file->kind != AG__TEXT_FILE && is_usable(file);
    EACH_FILE (file, group)
        if (file->kind == AG__FOREIGN_FILE && has_rows[split_of_name(file).split])
            ag__group_skip(group, file, "its format is not read, and there are rows beside it");
}

/* Sets each file's split, and returns whether there are any. */
static bool find_splits(const ag__file_group *group) {
    bool has_train = false, has_held_out = false, has_train_rows = false;
    EACH_FILE (file, group) {
        named_split name = split_of_name(file);
        if (name.split != AG__TRAIN_SPLIT || is_metadata(file) || !(name.is_exact || is_usable(file)))
            continue;
        has_train = true;
        has_train_rows |= file->kind != AG__TEXT_FILE && name.is_exact;
    }
    EACH_FILE (file, group) {
        named_split name   = split_of_name(file);
        bool        counts = has_train || (group->folder && name.is_exact && is_usable(file));
        file->split        = counts && !is_metadata(file) ? name.split : AG__NO_SPLIT;
        has_held_out |= file->split > AG__TRAIN_SPLIT;
    }
    if (has_held_out || (has_train_rows && group->folder)) return true;
    EACH_FILE (file, group)
        file->split = AG__NO_SPLIT;
    return false;
}

/* Whether the files that are in no split are something other than more training data. Text in a subfolder
 * named train is too weak a sign of that. */
static bool has_own_train_split(const ag__file_group *group) {
    EACH_FILE (file, group)
        if (file->split == AG__TRAIN_SPLIT &&
            (file->kind != AG__TEXT_FILE || !strchr(relative_name(file), '/')))
            return true;
    return false;
}

/* What is kept although it cannot be read fails later, with its own reason. */
static void skip_in_folder(const ag__file_group *group, const census *c, bool has_splits) {
    bool has_data    = c->n_rows + c->n_unknown + c->n_tokens > 0;
    bool is_notes    = c->n_prose > 0 && !(c->has_card && has_data);
    bool is_data_set = has_splits || c->has_card || (has_data && !is_notes);
    bool has_train   = has_own_train_split(group);
    EACH_FILE (file, group) {
        bool is_lines = file->kind == AG__JSON_FILE && !ag__has_extension(file->path, ".json");
        if (file->split) continue;
        if (is_metadata(file) && (is_data_set || (c->n_rows > 0 && !strchr(relative_name(file), '/'))))
            ag__group_skip(group, file, "it describes the data");
        else if (has_train)
            ag__group_skip(group, file, "it is in none of the folder's splits");
        else if (is_prose(file) && !is_notes && is_data_set)
            ag__group_skip(group, file, "text beside a data set's rows");
        else if (file->is_document && is_notes && !file->problem)
            file->kind = AG__TEXT_FILE;
        else if (file->kind == AG__TEXT_FILE
                     ? file->problem != NULL
                     : !is_usable(file) && !is_lines && (is_notes || (c->n_rows > 0 && !file->problem)))
            ag__group_skip(group, file, NULL);
    }
}

/* ---- Uses. ---- */

static ag_status refuse_missing(const ag__file_group *group, ag__split wanted, const ag__data_file *other) {
    return AG__FAIL(AG_ERR_FILE, "%s: there is no %s split; to use a file such as %s, name it alone",
                    group->folder ? group->folder : other->path, split_names[wanted], other->path);
}

static ag_status assign_uses(const ag__file_group *group, const ag__split_choice *choice, bool has_splits) {
    size_t         counts[AG__TEST_SPLIT + 1] = {0};
    ag__split      wanted                     = choice->split;
    ag__data_file *first                      = ag__group_next(group, NULL);
    if (!first) return AG_OK;
    EACH_FILE (file, group)
        counts[file->split ? file->split : AG__TRAIN_SPLIT]++;
    if (!has_splits && (choice->is_validation || !group->folder)) wanted = AG__TRAIN_SPLIT;
    if (!wanted)
        wanted = counts[AG__TEST_SPLIT]         ? AG__TEST_SPLIT
                 : counts[AG__VALIDATION_SPLIT] ? AG__VALIDATION_SPLIT
                                                : AG__TRAIN_SPLIT;
    if (!counts[wanted]) return refuse_missing(group, wanted, first);

    EACH_FILE (file, group) {
        ag__split split         = file->split ? file->split : AG__TRAIN_SPLIT;
        bool      is_validation = split == wanted ? choice->is_validation
                                                  : split == AG__VALIDATION_SPLIT && choice->takes_validation;
        file->use = is_validation ? AG__VALIDATION_DATA : split == wanted ? AG__MAIN_DATA : AG__UNUSED;
        if (file->use != AG__UNUSED && file->problem) return AG__FAIL(AG_ERR_FILE, "%s", file->problem);
    }
    return AG_OK;
}

static void report_doubts(const ag__file_group *group, const ag__split_choice *choice) {
    const ag__data_file *first = NULL, *first_object = NULL;
    size_t               n_prose = 0, n_objects = 0;
    EACH_FILE (file, group) {
        if (file->use == AG__UNUSED) continue;
        bool is_doubtful = file->kind == AG__TEXT_FILE && file->no_layout;
        /* Among notes, such an object is most likely a program's settings, so it needs no advice on rows. */
        bool is_object = group->folder && file->is_document && ag__has_extension(file->path, ".json");
        if (is_doubtful && is_object && n_objects++ == 0) first_object = file;
        if (is_doubtful && !is_object && n_prose++ == 0) first = file;
        named_split name = split_of_name(file);
        if (choice->is_for_training && !group->folder && name.is_exact && name.split == AG__TEST_SPLIT)
            ag__notice(group->log, "training on %s because it was named, though it looks like a test split",
                       file->path);
    }
    if (first_object)
        ag__notice(group->log, "read %zu JSON file%s of no known layout as running text: %s%s",
                   AG__COUNTED(n_objects), first_object->path, n_objects > 1 ? " and others" : "");
    if (first) ag__notice(group->log, "read as running text, not as rows: %s", first->no_layout);
    if (n_prose > 1)
        ag__notice(group->log, "read %zu more file%s of JSON or tables as running text",
                   AG__COUNTED(n_prose - 1));
}

ag_status ag__group_select(const ag__file_group *group, const ag__split_choice *choice) {
    census c = count_files(group);
    if (group->folder) {
        skip_token_files(group, &c);
        skip_converted_files(group);
        c = count_files(group);
    }
    bool has_splits = find_splits(group);
    group->corpus->has_splits |= has_splits;
    if (group->folder) skip_in_folder(group, &c, has_splits);
    /* Named files that have splits are most likely all the files of a folder, listed by the shell. */
    EACH_FILE (file, group)
        if (!group->folder && has_splits && is_metadata(file))
            ag__group_skip(group, file, "it describes the data");
    AG__TRY(assign_uses(group, choice, has_splits));
    report_doubts(group, choice);
    return AG_OK;
}
