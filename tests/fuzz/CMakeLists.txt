add_library(graphopt_fuzz_readers STATIC mutator.cc readers.cc)
graphopt_configure(graphopt_fuzz_readers)
target_link_libraries(graphopt_fuzz_readers PUBLIC graphopt::runtime absl::strings)

if(NOT GRAPHOPT_FUZZERS)
  return()
endif()

# The fuzzers count edges and leave comparisons untraced, since the tests run the same objects.
foreach(library ir patterns runtime)
  target_compile_options(graphopt_${library} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
endforeach()

foreach(reader graph rules pb pt2 pickle trace safetensors)
  add_executable(fuzz_${reader} EXCLUDE_FROM_ALL main.cc)
  graphopt_configure(fuzz_${reader})
  target_compile_definitions(fuzz_${reader} PRIVATE GRAPHOPT_READER="${reader}")
  target_link_libraries(fuzz_${reader} PRIVATE graphopt_fuzz_readers -fsanitize=fuzzer)
endforeach()
