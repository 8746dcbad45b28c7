file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
graphopt_library(patterns ${sources})
target_link_libraries(graphopt_patterns
  PUBLIC graphopt::ir
  PRIVATE absl::cleanup absl::flat_hash_map absl::function_ref absl::strings)

# In this order: a file may call what an earlier one defines, and earlier rules are tried first.
set(rule_files common
  canonicalize/views canonicalize/casts canonicalize/clamps canonicalize/amax canonicalize/transposes
  rewrite/fp8 rewrite/batch_norm rewrite/folding
  lower/pointwise lower/data lower/reductions lower/matmuls rewrite/gemm lower/norms
  lower/arithmetic lower/activations lower/scans lower/distances lower/attention lower/losses
  lower/products lower/recurrences
  lower/indexing lower/assembling lower/convolution lower/pooling lower/resampling
  rewrite/dequantize rewrite/scaled_mm
  raise/activations raise/norms raise/attention raise/pieces)
list(TRANSFORM rule_files REPLACE ".+" "${CMAKE_CURRENT_SOURCE_DIR}/rules/\\0.rules")
graphopt_embed(graphopt_patterns builtin_rules.inc ${rule_files})
