compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
mixed_precision: fp16
# The launcher rejects unknown keys at the top, and passes over those in a section.
mpirun_config:
  safe_precision:
    init_scale: 1024
    exclude: [LayerNorm]
