file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cc)
graphopt_library(runtime ${sources})
target_link_libraries(graphopt_runtime
  PUBLIC graphopt::patterns
  PRIVATE graphopt::kernels graphopt::onednn graphopt::openmp absl::cleanup absl::flat_hash_map absl::flat_hash_set
    ${CMAKE_DL_LIBS})
file(GLOB page_parts src/page/*.html src/page/*.css src/page/*.js)
graphopt_embed(graphopt_runtime page.inc ${page_parts})

if(GRAPHOPT_CUDA)
  find_package(CUDAToolkit 12.8 QUIET)
endif()
if(NOT GRAPHOPT_CUDA OR NOT TARGET CUDA::nvrtc OR NOT TARGET CUDA::cublasLt)
  message(STATUS "graphopt: building without the CUDA back end")
  return()
endif()

file(GLOB module_sources CONFIGURE_DEPENDS module/*.cc)
# cuDNN is loaded by the first problem for it, so the build needs only its headers.
find_path(GRAPHOPT_CUDNN_INCLUDE_DIR cudnn_graph.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
if(NOT GRAPHOPT_CUDNN_INCLUDE_DIR)
  list(FILTER module_sources EXCLUDE REGEX "/dnn_[a-z]+\\.cc$")
endif()
add_library(graphopt_cuda MODULE ${module_sources})
graphopt_configure(graphopt_cuda)
set_target_properties(graphopt_cuda PROPERTIES
  CXX_VISIBILITY_PRESET hidden BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR})
target_link_libraries(graphopt_cuda PRIVATE graphopt::ir absl::cleanup CUDA::cudart CUDA::nvrtc CUDA::cublasLt
  ${CMAKE_DL_LIBS})

if(GRAPHOPT_CUDNN_INCLUDE_DIR)
  target_include_directories(graphopt_cuda SYSTEM PRIVATE ${GRAPHOPT_CUDNN_INCLUDE_DIR})
  target_compile_definitions(graphopt_cuda PRIVATE GRAPHOPT_HAVE_CUDNN)
else()
  message(STATUS "graphopt: building without cuDNN 9; convolutions and attention on a GPU will be matmuls")
endif()
install(TARGETS graphopt_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cuda)

# A program that links the runtime finds the module through its run path. One that is installed
# just as it is built must not point into the build tree.
set(in_tree "$<NOT:$<BOOL:$<TARGET_PROPERTY:BUILD_WITH_INSTALL_RPATH>>>")
add_dependencies(graphopt_runtime graphopt_cuda)
target_link_options(graphopt_runtime INTERFACE
  "$<BUILD_INTERFACE:$<${in_tree}:LINKER:-rpath,$<TARGET_FILE_DIR:graphopt_cuda>>>"
  "$<INSTALL_INTERFACE:LINKER:-rpath,$<INSTALL_PREFIX>/${CMAKE_INSTALL_LIBDIR}>")
