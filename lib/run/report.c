/* report.html: one page with no script, which loads nothing. */
#include "run/run.h"

#include "base/c_locale.h"
#include "base/file.h"
#include "run/chart.h"

#include <math.h>
#include <stdlib.h>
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
    "mark{background:none}.answers{display:grid;grid-template-columns:repeat(3,1fr);gap:14px}\n";

/* Whatever `text` holds stays text. A control character or a stray byte shows as U+FFFD. */
static void write_text(ag__string *page, const char *text) {
    while (*text) {
        int32_t          code;
        utf8proc_ssize_t length = utf8proc_iterate((const unsigned char *)text, -1, &code);
        if (length < 0 || (code < ' ' && code != '\n' && code != '\t'))
            ag__string_printf(page, "&#xfffd;");
        else if (code < 128 && strchr("<>&'\"", code))
            ag__string_printf(page, "&#%d;", code);
        else
            ag__string_append(page, text, (size_t)length);
        text += length < 0 ? 1 : length;
    }
}

static void write_head(ag__string *page, const ag_run *run, const char *outcome) {
    ag__string_printf(page, "<!doctype html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n"
                            "<meta name='viewport' content='width=device-width,initial-scale=1'>\n");
    if (strcmp(outcome, "running") == 0)
        ag__string_printf(page, "<meta http-equiv='refresh' content='60'>\n");
    ag__string_printf(page, "<title>");
    write_text(page, run->folder.path);
    ag__string_printf(page, " - anegrad</title>\n<style>\n%s</style>\n</head>\n<body>\n<h1>", style);
    write_text(page, run->folder.path);
    ag__string_printf(page, " <span class='%s'>%s</span></h1>\n", outcome, outcome);

    const ag_estimate *estimate = &run->plan.estimate;
    ag__string_printf(page, "<p>%s parameters", ag__count_text((double)estimate->n_params).text);
    if (estimate->n_trainable < estimate->n_params)
        ag__string_printf(page, ", %s of them trained", ag__count_text((double)estimate->n_trainable).text);
    ag__string_printf(
        page, " &middot; %s tokens of data &middot; %zu &times; %zu tokens a step &middot; %s, %s</p>\n",
        ag__count_text((double)run->data.n_tokens).text, run->settings.step_windows,
        run->settings.trainer.seq, ag_device_name(run->model->device),
        ag_device_precision(run->model->device));
}

static void write_tile(ag__string *page, const char *label, ag__short_text value) {
    ag__string_printf(page, "<div><small>%s</small><b>%s</b></div>\n", label, value.text);
}

static void write_tiles(ag__string *page, const ag_run *run) {
    ag_run_info info = AG_INIT(ag_run_info);
    ag_run_describe(run, &info);
    ag__string_printf(page, "<div class='tiles'>\n");
    if (info.val_tokens)
        write_tile(page, "Held-out loss", ag__loss_text(info.val_loss));
    else if (run->data.n_val_windows)
        write_tile(page, "Held-out sample, latest", ag__loss_text(info.sample_val_loss));
    if (!isnan(info.preference_accuracy))
        write_tile(page, "Held-out preference accuracy, %",
                   ag__number_text(round(100 * info.preference_accuracy)));
    write_tile(page, "Training loss, smoothed", ag__loss_text(info.smooth_loss));
    write_tile(page, "Steps", ag__count_text((double)info.step));
    write_tile(page, "Time", ag__duration_text(info.seconds));
    if (isfinite(info.tokens_per_s)) write_tile(page, "Tokens a second", ag__count_text(info.tokens_per_s));
    write_tile(page, "Peak memory", ag__bytes_text(info.peak_memory_bytes));
    ag__string_printf(page, "</div>\n");
}

static void write_answer(ag__string *page, const char *label, const char *text, const char *expected) {
    if (!text) return;
    ag__string_printf(page, "<small>%s%s</small><pre>", label,
                      !expected                     ? ""
                      : strcmp(text, expected) == 0 ? ", the same"
                                                    : ", different");
    write_text(page, text);
    ag__string_printf(page, "</pre>\n");
}

static void write_comparison(ag__string *page, const ag_run *run) {
    if (!run->metrics.has_initial_loss) return;
    ag__string_printf(page,
                      "<section><h2>Did it help?</h2><p>The held-out loss was <b>%s</b> before training",
                      ag__loss_text(run->metrics.initial_loss).text);
    if (run->val_tokens)
        ag__string_printf(page, ", and is <b>%s</b> after", ag__loss_text(run->val_loss).text);
    ag__string_printf(page, ".</p>\n");
    ag_run_answer answer = AG_INIT(ag_run_answer);
    for (size_t i = 0; ag_run_read_answer(run, i, &answer); i++) {
        write_answer(page, "Held-out prompt", answer.prompt, NULL);
        ag__string_printf(page, "<div class='answers'><div>");
        write_answer(page, "Expected", answer.expected, NULL);
        ag__string_printf(page, "</div><div>");
        write_answer(page, "Before", answer.before, answer.expected);
        ag__string_printf(page, "</div><div>");
        write_answer(page, "After", answer.after, answer.expected);
        ag__string_printf(page, "</div></div>\n");
    }
    ag__string_printf(page, "</section>\n");
}

/* Which files were used for what. */
static void write_sources(ag__string *page, const ag_dataset_info *data) {
    if (!data->train_source) return;
    ag__string_printf(page, "<section><h2>Data</h2><p>Training: ");
    write_text(page, data->train_source);
    ag__string_printf(page, "<br>Held out: ");
    write_text(page, data->val_source ? data->val_source : "nothing");
    ag__string_printf(page, "</p></section>\n");
}

static void write_curves(ag__string *page, const ag_run *run) {
    const ag__metrics   *metrics = &run->metrics;
    const ag__run_state *state   = &run->state;
    if (!metrics->loss.count) return;
    double epochs = (double)(state->step * run->settings.step_windows) / (double)run->data.n_train_windows;
    ag__string_printf(
        page,
        "<section><h2>Loss</h2><p>Nats per token by step, over %.2f epochs: <b class='first'>training</b>",
        epochs);
    if (metrics->val_loss.count)
        ag__string_printf(page, " and <b class='second'>a sample of the held-out data</b>");
    if (state->best_step)
        ag__string_printf(page, ". best/ holds step %s, at %s on that sample",
                          ag__count_text((double)state->best_step).text,
                          ag__loss_text(state->best_loss).text);
    if (metrics->n_skipped)
        ag__string_printf(page, ". Steps skipped for a gradient that was not finite: %zu",
                          metrics->n_skipped);
    ag__string_printf(page, ".</p>\n");
    double steps = (double)state->steps;
    ag__write_chart(page,
                    &(ag__chart){"Loss by step", &metrics->loss, &metrics->val_loss, steps, 320, false});
    ag__string_printf(page, "</section>\n<section><h2>Learning rate</h2>\n");
    ag__write_chart(page,
                    &(ag__chart){"Learning rate by step", &metrics->learning_rate, NULL, steps, 160, true});
    ag__string_printf(page, "</section>\n");
}

static void write_timings(ag__string *page, const ag__metrics *metrics) {
    if (!metrics->n_timings) return;
    double total = 1e-9;
    for (size_t i = 0; i < metrics->n_timings; i++)
        total += metrics->timings[i].milliseconds;
    ag__string_printf(
        page, "<section><h2>Time per kernel</h2><p>In a mean step. The two lanes can overlap.</p>\n"
              "<div class='wide'>"
              "<table><tr><th>Task</th><th>Lane</th><th>Calls</th><th>ms</th><th>Share</th><th></th></tr>\n");
    for (size_t i = 0; i < metrics->n_timings; i++) {
        const ag__task_timing *timing = &metrics->timings[i];
        const char            *lane   = strcmp(timing->lane, "host") == 0 ? "host" : "device";
        ag__string_printf(page, "<tr><td>");
        write_text(page, timing->name);
        ag__string_printf(page, "</td><td class='%s'>%s</td><td>%.0f</td><td>%.2f</td><td>%.1f%%</td>", lane,
                          lane, timing->calls, timing->milliseconds, 100 * timing->milliseconds / total);
        ag__string_printf(page, "<td><i class='%s' style='width:%.1f%%'></i></td></tr>\n", lane,
                          100 * timing->milliseconds / fmax(metrics->timings[0].milliseconds, 1e-9));
    }
    ag__string_printf(page, "</table></div></section>\n");
}

static void write_samples(ag__string *page, const ag__metrics *metrics) {
    if (!metrics->n_samples) return;
    ag__string_printf(page,
                      "<section><h2>Samples</h2><p>The latest, and the first. A prompt is in grey.</p>\n");
    for (size_t i = metrics->n_samples; i-- > 0;) {
        ag__string_printf(page, "<small>Step %s</small><pre><mark>",
                          ag__count_text((double)metrics->samples[i].step).text);
        write_text(page, metrics->samples[i].prompt);
        ag__string_printf(page, "</mark>");
        write_text(page, metrics->samples[i].text);
        ag__string_printf(page, "</pre>\n");
    }
    ag__string_printf(page, "</section>\n");
}

static void write_page(ag__string *page, const ag_run *run, const char *outcome) {
    write_head(page, run, outcome);
    write_tiles(page, run);
    write_comparison(page, run);
    write_curves(page, run);
    write_samples(page, &run->metrics);
    write_timings(page, &run->metrics);
    write_sources(page, &run->data);
    if (run->settings.command) {
        ag__string_printf(page, "<section><h2>Command</h2><pre>");
        write_text(page, run->settings.command);
        ag__string_printf(page, "</pre></section>\n");
    }
    ag__string_printf(page,
                      "<footer>anegrad %s. Every step is in metrics.jsonl.</footer>\n</body>\n</html>\n",
                      ag_version());
}

static ag_status write_file(const ag_run *run, const char *outcome) {
    locale_t previous;
    if (!ag__c_locale_enter(&previous)) return AG__NO_MEMORY();
    ag__string page = {0};
    write_page(&page, run, outcome);
    ag__c_locale_leave(previous);
    ag_status status =
        page.failed ? AG__NO_MEMORY()
                    : ag__file_write(ag__run_path(&run->folder, AG__RUN_REPORT).text, page.data, page.length);
    free(page.data);
    return status;
}

void ag__run_write_report(ag_run *run, const char *outcome) {
    if (run->rank || !ag__run_folder_is_held(&run->folder)) return;
    if (write_file(run, outcome) != AG_OK) ag__notice(&run->log, "%s", ag_last_error());
}
