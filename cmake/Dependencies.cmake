# The libraries that graphopt links. The installed package includes this file too.
find_package(absl REQUIRED)
find_package(Protobuf MODULE REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(ZLIB REQUIRED)

# Debian 12's CMake package for libzip aborts, and the one for oneDNN wants OpenCL's headers.
find_package(PkgConfig REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)
if(NOT TARGET graphopt::onednn)
  find_library(GRAPHOPT_ONEDNN_LIBRARY dnnl REQUIRED)
  find_path(GRAPHOPT_ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl.h REQUIRED)
  add_library(graphopt::onednn UNKNOWN IMPORTED)
  set_target_properties(graphopt::onednn PROPERTIES
    IMPORTED_LOCATION ${GRAPHOPT_ONEDNN_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${GRAPHOPT_ONEDNN_INCLUDE_DIR})
endif()
