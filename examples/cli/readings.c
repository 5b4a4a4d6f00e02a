#include "readings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_COLUMNS = 44 };

static void print_row(const ag_reading *row) {
    printf("  %-*s", NAME_COLUMNS, row->name);
    if (strlen(row->name) > NAME_COLUMNS) printf("\n  %*s", NAME_COLUMNS, "");
    if (row->failed) fputs(" FAILS:", stdout);
    if (!isnan(row->value)) printf(fabs(row->value) < 1000 ? " %.3g" : " %.0f", row->value);
    if (row->unit) printf("%s%s", row->unit[0] == '%' ? "" : " ", row->unit);
    if (row->text) printf(isnan(row->value) ? " %s" : " (%s)", row->text);
    putchar('\n');
    fflush(stdout);
}

static void write_row(cli_json *json, const ag_reading *row) {
    cli_json_open(json, NULL, '{');
    cli_json_string(json, "section", row->section);
    cli_json_string(json, "name", row->name);
    cli_json_number(json, "value", row->value);
    cli_json_string(json, "unit", row->unit);
    cli_json_string(json, "text", row->text);
    cli_json_bool(json, "failed", row->failed);
    cli_json_close(json, '}');
}

void cli_readings_add(cli_readings *self, const ag_reading *row) {
    if (self->as_json) {
        write_row(&self->json, row);
        return;
    }
    if (strcmp(self->section, row->section) != 0)
        printf("%s%s\n", self->section[0] ? "\n" : "", row->section);
    snprintf(self->section, sizeof self->section, "%s", row->section);
    print_row(row);
}

int cli_readings_begin(cli_readings *self, const char *key, char bracket) {
    if (!self->as_json) return CLI_DONE;
    FILE *stream = open_memstream(&self->held, &self->held_bytes);
    if (!stream) return cli_fail("out of memory");
    self->json = cli_json_begin(stream);
    cli_json_open(&self->json, key, bracket);
    return CLI_DONE;
}

int cli_readings_end(cli_readings *self, ag_status status) {
    if (!self->as_json) return cli_exit_status(status);
    cli_json_end(&self->json);
    bool is_whole = fclose(self->json.stream) == 0;
    if (is_whole && status == AG_OK) fwrite(self->held, 1, self->held_bytes, stdout);
    free(self->held);
    return is_whole ? cli_exit_status(status) : cli_fail("out of memory");
}
