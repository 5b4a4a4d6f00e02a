/* The tokens of MIL text. */
#ifndef AG_MIL_LEXER_H
#define AG_MIL_LEXER_H

#include <stddef.h>

/* A punctuation mark's kind is its own character. */
enum ag__token_kind {
    AG__TOKEN_END = 256,
    AG__TOKEN_NAME,
    AG__TOKEN_NUMBER, /* starts like one; it may still be misspelt */
    AG__TOKEN_STRING, /* with its quotes */
    AG__TOKEN_ARROW,
    AG__TOKEN_OPEN_STRING, /* its line ends before it does */
    AG__TOKEN_STRAY        /* one byte that starts no token */
};

typedef struct ag__token {
    int         kind;
    const char *text;
    size_t      length;
    size_t      line, column; /* from 1; a column is a byte */
} ag__token;

typedef struct ag__lexer {
    const char *at, *end, *line_start;
    size_t      line;
} ag__lexer;

ag__lexer ag__lexer_start(const char *text, size_t length);
ag__token ag__lexer_next(ag__lexer *lexer);

#endif
