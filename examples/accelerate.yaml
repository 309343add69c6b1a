distributed_type: "NO"
num_processes: 1
mixed_precision: fp16
mpirun_config:  # the launcher allows unknown keys only inside a section
  safe_precision:
    exclude: [LayerNorm]
