/* report.html: one page with no script, which loads nothing. */
#include "chart.h"
#include "machine.h"
#include "run.h"
#include "units.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <unistd.h>
#include <utf8proc.h>

static const char style[] =
    ":root{color-scheme:light dark;--page:#f6f6f3;--card:#fff;--ink:#1c1d21;--soft:#666a73;--rule:#e5e5e0;"
    "--first:#2563c9;--second:#d9730d;--good:#1a7f4b;--bad:#c3352b}\n"
    "@media(prefers-color-scheme:dark){:root{--page:#131418;--card:#1c1e24;--ink:#e9eaee;--soft:#9a9faa;"
    "--rule:#2e3139;--first:#6ea3f7;--second:#f5a54a;--good:#5cc98d;--bad:#f4796f}}\n"
    "*{box-sizing:border-box}\n"
    "body{max-width:1010px;margin:0 auto;padding:36px 20px;background:var(--page);color:var(--ink);"
    "font:15px/1.5 system-ui,-apple-system,Inter,sans-serif;font-variant-numeric:tabular-nums}\n"
    "h1{margin:0;font-size:26px;overflow-wrap:anywhere}h2{margin:0;font-size:16px}p{margin:2px 0 12px}\n"
    "p,small,th,footer,mark{color:var(--soft)}footer{margin-top:20px;font-size:13px}\n"
    "h1 span{margin-left:6px;padding:3px 11px;border:1px solid;border-radius:20px;font-size:13px;"
    "vertical-align:middle;white-space:nowrap;color:var(--second)}\n"
    "h1 .finished{color:var(--good)}h1 .failed,h1 .diverged{color:var(--bad)}\n"
    "section,.tiles div{background:var(--card);border:1px solid var(--rule);border-radius:10px}\n"
    "section{margin-top:14px;padding:18px 22px}section p{font-size:13px}\n"
    ".tiles{display:grid;grid-template-columns:repeat(auto-fit,minmax(145px,1fr));gap:14px;margin-top:20px}\n"
    ".tiles div{padding:12px 16px}.tiles b{display:block;font-size:22px;font-weight:600}\n"
    ".wide{overflow-x:auto}svg{display:block;width:100%;min-width:620px}text{fill:var(--soft);font-size:12px}"
    "\n"
    ".grid{stroke:var(--rule)}polyline{fill:none;stroke:currentColor;stroke-width:1.8;stroke-linejoin:round;"
    "stroke-linecap:round}\n"
    ".first,.device{color:var(--first)}.second,.host{color:var(--second)}"
    "circle{fill:var(--second);stroke:var(--card)}\n"
    "table{width:100%;border-collapse:collapse;font-size:14px}\n"
    "th,td{padding:4px 14px 4px 0;text-align:right;white-space:nowrap;font-weight:400}\n"
    "tr>:first-child,tr>:nth-child(2){text-align:left}td{border-top:1px solid var(--rule)}\n"
    "td:last-child{width:45%;padding:0}td "
    "i{display:block;height:10px;border-radius:3px;background:currentColor}\n"
    "pre{margin:4px 0 14px;padding:12px 14px;border-radius:8px;background:var(--page);white-space:pre-wrap;"
    "overflow-wrap:anywhere;font:13px/1.5 ui-monospace,Menlo,'DejaVu Sans Mono',monospace}"
    "mark{background:none}\n";

/* Whatever `text` holds stays text. A control character or a stray byte shows as U+FFFD. */
static void write_text(FILE *page, const char *text) {
    while (*text) {
        int32_t          code;
        utf8proc_ssize_t length = utf8proc_iterate((const unsigned char *)text, -1, &code);
        if (length < 0 || (code < ' ' && code != '\n' && code != '\t'))
            fputs("&#xfffd;", page);
        else if (code < 128 && strchr("<>&'\"", code))
            fprintf(page, "&#%d;", code);
        else
            fwrite(text, 1, (size_t)length, page);
        text += length < 0 ? 1 : length;
    }
}

static void write_head(FILE *page, const train_run *run, const char *outcome) {
    fputs("<!doctype html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n"
          "<meta name='viewport' content='width=device-width,initial-scale=1'>\n",
          page);
    if (strcmp(outcome, "running") == 0) fputs("<meta http-equiv='refresh' content='60'>\n", page);
    fputs("<title>", page);
    write_text(page, run->out);
    fprintf(page, " - anegrad</title>\n<style>\n%s</style>\n</head>\n<body>\n<h1>", style);
    write_text(page, run->out);
    fprintf(page, " <span class='%s'>%s</span></h1>\n", outcome, outcome);

    const ag_estimate *estimate = &run->plan.estimate;
    fprintf(page, "<p>%s parameters", train_count((double)estimate->n_params).text);
    if (estimate->n_trainable < estimate->n_params)
        fprintf(page, ", %s of them trained", train_count((double)estimate->n_trainable).text);
    fprintf(page, " &middot; %s tokens of data &middot; %zu &times; %zu tokens a step &middot; %s, %s</p>\n",
            train_count((double)run->data.n_tokens).text, train_step_windows(run), run->options.trainer.seq,
            ag_device_name(run->device), ag_device_precision(run->device));
}

static void write_tile(FILE *page, const char *label, train_words value) {
    fprintf(page, "<div><small>%s</small><b>%s</b></div>\n", label, value.text);
}

static void write_tiles(FILE *page, const train_run *run) {
    const train_curve *held_out = &run->metrics.val_loss;
    double             val_loss =
        run->val_tokens || !held_out->count ? run->val_loss : held_out->points[held_out->count - 1].value;
    fputs("<div class='tiles'>\n", page);
    if (run->data.n_val_windows) write_tile(page, "Held-out loss", train_loss(val_loss));
    write_tile(page, "Training loss", train_loss(run->state.smooth_loss));
    write_tile(page, "Steps", train_count((double)run->state.step));
    write_tile(page, "Time", train_duration(train_elapsed(run)));
    if (run->recent_seconds > 0)
        write_tile(page, "Tokens a second",
                   train_count((double)train_step_tokens(run) / run->recent_seconds));
    write_tile(page, "Peak memory", train_bytes(train_peak_memory()));
    fputs("</div>\n", page);
}

static void write_curves(FILE *page, const train_run *run) {
    const train_metrics *metrics = &run->metrics;
    const train_state   *state   = &run->state;
    if (!metrics->loss.count) return;
    double epochs = (double)(state->step * train_step_windows(run)) / (double)run->data.n_train_windows;
    fprintf(
        page,
        "<section><h2>Loss</h2><p>Nats per token by step, over %.2f epochs: <b class='first'>training</b>",
        epochs);
    if (state->best_step)
        fprintf(page, " and <b class='second'>a sample of the held-out data</b>, which was lowest at step %s",
                train_count((double)state->best_step).text);
    if (metrics->n_skipped)
        fprintf(page, ". Steps skipped for a gradient that was not finite: %zu", metrics->n_skipped);
    fputs(".</p>\n", page);
    double steps = (double)state->steps;
    train_write_chart(page,
                      &(train_chart){"Loss by step", &metrics->loss, &metrics->val_loss, steps, 320, false});
    fputs("</section>\n<section><h2>Learning rate</h2>\n", page);
    train_write_chart(
        page, &(train_chart){"Learning rate by step", &metrics->learning_rate, NULL, steps, 160, true});
    fputs("</section>\n", page);
}

static void write_timings(FILE *page, const train_metrics *metrics) {
    if (!metrics->n_timings) return;
    double total = 1e-9;
    for (size_t i = 0; i < metrics->n_timings; i++)
        total += metrics->timings[i].milliseconds;
    fputs("<section><h2>Time per kernel</h2><p>In a mean step. The two lanes can overlap.</p>\n<div "
          "class='wide'>"
          "<table><tr><th>Task</th><th>Lane</th><th>Calls</th><th>ms</th><th>Share</th><th></th></tr>\n",
          page);
    for (size_t i = 0; i < metrics->n_timings; i++) {
        const train_timing *timing = &metrics->timings[i];
        const char         *lane   = strcmp(timing->lane, "host") == 0 ? "host" : "device";
        fputs("<tr><td>", page);
        write_text(page, timing->name);
        fprintf(page, "</td><td class='%s'>%s</td><td>%.0f</td><td>%.2f</td><td>%.1f%%</td>", lane, lane,
                timing->calls, timing->milliseconds, 100 * timing->milliseconds / total);
        fprintf(page, "<td><i class='%s' style='width:%.1f%%'></i></td></tr>\n", lane,
                100 * timing->milliseconds / fmax(metrics->timings[0].milliseconds, 1e-9));
    }
    fputs("</table></div></section>\n", page);
}

static void write_samples(FILE *page, const train_metrics *metrics) {
    if (!metrics->n_samples) return;
    fputs("<section><h2>Samples</h2><p>The latest, and the first. A prompt is in grey.</p>\n", page);
    for (size_t i = metrics->n_samples; i-- > 0;) {
        fprintf(page, "<small>Step %s</small><pre><mark>",
                train_count((double)metrics->samples[i].step).text);
        write_text(page, metrics->samples[i].prompt);
        fputs("</mark>", page);
        write_text(page, metrics->samples[i].text);
        fputs("</pre>\n", page);
    }
    fputs("</section>\n", page);
}

static void write_page(FILE *page, const train_run *run, const char *outcome) {
    write_head(page, run, outcome);
    write_tiles(page, run);
    write_curves(page, run);
    write_timings(page, &run->metrics);
    write_samples(page, &run->metrics);
    fputs("<section><h2>Command</h2><pre>anegrad", page);
    for (char **word = run->call->argv + 1; *word; word++) {
        fputc(' ', page);
        write_text(page, *word);
    }
    fprintf(
        page,
        "</pre></section>\n<footer>anegrad %s. Every step is in metrics.jsonl.</footer>\n</body>\n</html>\n",
        ag_version());
}

/* Renamed into place, so that a browser never sees half a page. */
void train_write_report(train_run *run, const char *outcome) {
    if (run->rank) return;
    train_path path = train_file(run, "report.html"), partial = train_file(run, "report.html.partial");
    FILE      *page = fopen(partial.text, "w");
    if (page) {
        write_page(page, run, outcome);
        bool failed = ferror(page);
        if (fclose(page) == 0 && !failed && rename(partial.text, path.text) == 0) return;
    }
    train_say(run, "%s: cannot write: %s", path.text, strerror(errno));
    unlink(partial.text);
}
