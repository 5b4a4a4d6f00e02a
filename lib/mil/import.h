/* Import: a parsed MIL function becomes an IR function. */
#ifndef AG_MIL_IMPORT_H
#define AG_MIL_IMPORT_H

#include "ir/ir.h"
#include "mil/blob.h"

/* The result has only primitive ops, each named after its statement; MIL ops that the IR lacks are
 * decomposed where they can be. Its ports have the names, order, shapes and element types of the text,
 * and are dense. It owns its constants, so it needs neither the program nor the files afterwards.
 *
 * A message starts "line N: ". AG_ERR_INVALID is a wrong program, AG_ERR_UNSUPPORTED a valid one that
 * the IR cannot hold, and AG_ERR_FILE a bad blob. `files` may be NULL. */
ag_status ag__mil_import(const ag__mil_function *function, ag__mil_files *files, ag__func **out);

/* Checks one statement's declared types against those that follow from its operands'. Gives
 * AG_ERR_UNSUPPORTED where it cannot tell. The message has no line. */
ag_status ag__mil_verify_statement(const ag__mil_statement *statement);

#endif
