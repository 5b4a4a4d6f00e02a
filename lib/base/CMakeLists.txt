target_sources(anegrad_objects PRIVATE
  dtype.c
  encoding.c
  error.c
  exchange.c
  file.c
  json.c
  json_parse.c
  machine.c
  memory.c
  options.c
  queue.c
  safetensors.c
  string.c
  units.c
)
