file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
graphopt_library(patterns ${sources})
target_link_libraries(graphopt_patterns
  PUBLIC graphopt::ir
  PRIVATE absl::flat_hash_map absl::function_ref absl::strings)

# In this order: a file may call what an earlier one defines, and earlier rules are tried first.
set(rule_files common views casts clamps amax transposes fp8 batch_norm folding
  pointwise data reductions matmuls gemm norms
  arithmetic activations scans distances attention losses products recurrences
  indexing assembling convolution pooling resampling
  dequantize scaled_mm)
list(TRANSFORM rule_files REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/rules/\\0.rules")
graphopt_embed(graphopt_patterns builtin_rules.inc ${rule_files})
