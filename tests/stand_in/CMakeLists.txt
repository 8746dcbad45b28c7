file(GLOB sources CONFIGURE_DEPENDS *.cc)
if(GRAPHOPT_CUDNN_INCLUDE_DIR)
  set(cudnn_headers ${GRAPHOPT_CUDNN_INCLUDE_DIR})
else()
  list(FILTER sources EXCLUDE REGEX "/(cudnn|dnn_graphs)\\.cc$")
endif()
add_library(graphopt_stand_in MODULE ${sources})
graphopt_configure(graphopt_stand_in)
# NVIDIA's headers alone: it calls the libraries that the module has loaded.
target_include_directories(graphopt_stand_in SYSTEM PRIVATE
  ${CUDAToolkit_INCLUDE_DIRS} ${cudnn_headers})
target_link_libraries(graphopt_stand_in PRIVATE graphopt::runtime graphopt::kernels absl::strings)
file(GLOB records CONFIGURE_DEPENDS *.tsv)
graphopt_embed(graphopt_stand_in records.inc ${records})
# Under the driver's name, so that graphopt finds one.
target_link_options(graphopt_stand_in PRIVATE LINKER:-soname,libcuda.so.1 LINKER:--as-needed
  LINKER:--no-undefined LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
