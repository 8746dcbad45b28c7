file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
graphopt_library(kernels ${sources})
target_link_libraries(graphopt_kernels PUBLIC graphopt::ir PRIVATE absl::strings graphopt::openmp)

file(GLOB device_sources CONFIGURE_DEPENDS src/scalar_ops.h src/cuda/device/*
  internal/cuda/emu_host.h)
graphopt_embed(graphopt_kernels device_sources.inc ${device_sources})

# No flag here changes a result: the first two only promise that errno and exception flags are not
# read, which lets loops with comparisons and square roots be vectorized. Buffers are bytes that
# loops view as elements.
file(GLOB loops CONFIGURE_DEPENDS src/cpu/*_loops.cc)
list(REMOVE_ITEM loops ${CMAKE_CURRENT_SOURCE_DIR}/src/cpu/fused_loops.cc)
# No vector is passed to a function that is not inlined, so their ABI does not matter.
set_source_files_properties(${loops} src/cpu/routines.cc src/cpu/worker.cc PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math;-fno-strict-aliasing;-O3;-Wno-psabi")
# Clang takes minutes to unroll loops that a sanitizer has filled with checks.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize AND CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  set_property(SOURCE ${loops} APPEND PROPERTY COMPILE_OPTIONS -O1 -mllvm -unroll-count=1 -Wno-pass-failed)
endif()
# A product's terms are never rounded on their own.
set_property(SOURCE src/cpu/product_loops.cc APPEND PROPERTY COMPILE_OPTIONS -ffp-contract=fast)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  find_path(GRAPHOPT_XBYAK_INCLUDE_DIR xbyak/xbyak.h REQUIRED)
  target_include_directories(graphopt_kernels SYSTEM PRIVATE ${GRAPHOPT_XBYAK_INCLUDE_DIR})
endif()

include(CheckLibraryExists)
check_library_exists(mvec _ZGVdN8v_erff "" GRAPHOPT_HAVE_LIBMVEC)
if(GRAPHOPT_HAVE_LIBMVEC)
  # Only GCC can be told of the vector forms.
  target_compile_definitions(graphopt_kernels PRIVATE $<$<CXX_COMPILER_ID:GNU>:GRAPHOPT_HAVE_LIBMVEC>)
  target_link_libraries(graphopt_kernels PRIVATE mvec)
endif()
