target_sources(anegrad_objects PRIVATE
  adamw.c
  backward.c
  checkpoint.c
  checkpoint_load.c
  checkpoint_read.c
  checkpoint_save.c
  estimate.c
  join.c
  optimizer.c
  plan_listing.c
  process_group.c
  step.c
  timeline.c
  trainer.c
)
