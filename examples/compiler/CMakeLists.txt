# Builds as part of graphopt, or alone against an installed one:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
# With -DGRAPHOPT_URL=URL -DGRAPHOPT_TAG=COMMIT instead, it fetches and builds graphopt.
cmake_minimum_required(VERSION 3.25)
project(graphopt_example_compiler LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND GRAPHOPT_URL)
  include(FetchContent)
  FetchContent_Declare(graphopt GIT_REPOSITORY ${GRAPHOPT_URL} GIT_TAG ${GRAPHOPT_TAG})
  FetchContent_MakeAvailable(graphopt)
elseif(PROJECT_IS_TOP_LEVEL)
  find_package(graphopt 0.1 REQUIRED)
endif()

# The compiler's op and rules need only the rewriter.
add_library(example_swiglu OBJECT swiglu.cc)
target_link_libraries(example_swiglu PUBLIC graphopt::patterns)

add_executable(graphopt_example_rewrite rewrite.cc)
target_link_libraries(graphopt_example_rewrite PRIVATE example_swiglu)

add_executable(graphopt_example_compiler main.cc)
target_link_libraries(graphopt_example_compiler PRIVATE example_swiglu graphopt::runtime)

if(NOT PROJECT_IS_TOP_LEVEL)
  foreach(target example_swiglu graphopt_example_rewrite graphopt_example_compiler)
    graphopt_configure(${target})
  endforeach()
  add_test(NAME example_compiler COMMAND graphopt_example_compiler)
endif()
