target_sources(anegrad_objects PRIVATE
  checkpoint.c
  checkpoint_load.c
  checkpoint_save.c
  inference.c
  optimizer.c
  plan_listing.c
  step.c
  timeline.c
  trainer.c
)
