find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  message(STATUS "graphopt: building without the benchmarks, which need Google Benchmark")
  return()
endif()

add_executable(graphopt_bench_rewrite rewrite_bench.cc families.cc heap_meter.cc)
graphopt_configure(graphopt_bench_rewrite)
target_link_libraries(graphopt_bench_rewrite PRIVATE graphopt::patterns benchmark::benchmark)

# Each benchmark aborts unless the expected rewrites were made, so its small size is a test.
add_test(NAME bench_rewrite COMMAND graphopt_bench_rewrite
  --benchmark_filter=/1000$ --benchmark_min_time=0.001)

add_library(graphopt_run_bench OBJECT run_bench.cc)
graphopt_configure(graphopt_run_bench)
target_link_libraries(graphopt_run_bench PUBLIC graphopt::runtime benchmark::benchmark)

foreach(subject kernel graph)
  add_executable(graphopt_bench_${subject}s ${subject}_bench.cc)
  graphopt_configure(graphopt_bench_${subject}s)
  target_link_libraries(graphopt_bench_${subject}s PRIVATE graphopt_run_bench)
endforeach()

# These fail if a graph does not run.
add_test(NAME bench_kernels COMMAND graphopt_bench_kernels
  "--benchmark_filter=/(bf16/256|f32/2)/" --benchmark_min_time=0.000001)
add_test(NAME bench_graphs COMMAND graphopt_bench_graphs
  --benchmark_filter=/16/ --benchmark_min_time=0.000001)
