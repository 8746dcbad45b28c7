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
