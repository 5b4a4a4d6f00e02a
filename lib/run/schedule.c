/* The length of the schedule and of its warm-up. Under a time budget both follow the clock. */
#include "run/run.h"

#include <math.h>

#define SLOW_DISK_BYTES_PER_S 300e6
#define WARMUP_SHARE 0.1 /* of a run that is too short for the default warm-up */

enum { STEPS_TO_JUDGE_SPEED = 5 };

/* The budget, less the time for the last checkpoint, the model and the final validation. */
static double usable_seconds(const ag_run *run, double elapsed) {
    double budget         = run->settings.budget_seconds;
    double window_seconds = elapsed / (double)(run->state.step * run->settings.step_windows);
    double validation     = (double)ag__run_final_val_windows(run) * window_seconds / 3; /* forward only */
    double saving         = (run->plan.checkpoint_bytes + run->plan.model_bytes) / SLOW_DISK_BYTES_PER_S;
    return budget - fmin(validation + saving, budget / 4);
}

static void warn_of_warmup(ag_run *run, double steps) {
    size_t warmup = run->state.warmup;
    if (run->has_warned_of_warmup || run->settings.fits_warmup || warmup < 2 || (double)warmup < steps)
        return;
    ag__notice(&run->log,
               "the warm-up takes %zu steps and the run has %s%.0f, so the learning rate is still rising at "
               "the end: try --warmup %.0f",
               warmup, run->settings.budget_seconds > 0 ? "time for about " : "", steps,
               ceil(WARMUP_SHARE * steps));
    run->has_warned_of_warmup = true;
}

/* The share of the steps that is done follows the share of the time that is spent, so the decay ends with the
 * budget even if the machine's speed changes. That count starts low, because the time spent includes reading
 * the data. So the warm-up goes by the speed of the latest steps instead. */
static void fit_to_budget(ag_run *run) {
    ag__run_state *state = &run->state;
    double         step = (double)state->step, most = (double)run->settings.trainer.steps;
    double         elapsed = ag__run_elapsed(run), usable = usable_seconds(run, elapsed);
    state->steps = elapsed >= usable ? state->step : (size_t)fmin(ceil(step * usable / elapsed), most);

    size_t n_timed = state->step - run->first_step;
    if (!n_timed || state->step > state->warmup) return;
    double expected = fmin(round(step + fmax(usable - elapsed, 0) / run->speed.recent_seconds), most);
    if (run->settings.fits_warmup && state->step < state->warmup)
        state->warmup = (size_t)fmin(fmax(ceil(WARMUP_SHARE * expected), step + 1), AG__RUN_DEFAULT_WARMUP);
    if (n_timed >= STEPS_TO_JUDGE_SPEED || state->step == state->steps) warn_of_warmup(run, expected);
}

void ag__run_fit_schedule(ag_run *run) {
    run->state.steps = run->settings.trainer.steps;
    if (run->settings.budget_seconds > 0 && run->state.step > 0)
        fit_to_budget(run);
    else if (run->settings.budget_seconds == 0 && run->state.step < run->state.steps)
        warn_of_warmup(run, (double)run->state.steps);
}
