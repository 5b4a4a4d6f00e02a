target_sources(anegrad_objects PRIVATE
  inference.c
  optimizer.c
  step.c
  timeline.c
  trainer.c
)
