target_sources(anegrad_objects PRIVATE absent.c)
