target_sources(anegrad_objects PRIVATE
  checkpoint.c
  checkpoint_load.c
  checkpoint_save.c
  inference.c
  join.c
  optimizer.c
  plan_listing.c
  step.c
  team.c
  timeline.c
  trainer.c
)
