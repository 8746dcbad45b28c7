# `cpack` in the build folder makes a tarball and a .deb. The CUDA module, if it was built, is in
# the tarball and in a .deb of its own, so that the first depends on nothing of NVIDIA's.
set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_CONTACT "graphopt maintainers")
set(CPACK_PACKAGE_VENDOR graphopt)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "rewriter and runtime for PyTorch graphs")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_COMPONENTS_ALL main)
if(TARGET graphopt_cuda)
  list(APPEND CPACK_COMPONENTS_ALL cuda)
endif()

set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION devel)
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME graphopt)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The command, and the C++ libraries with their headers.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
# For pictures, for proofs, and for linking the static libraries.
set(CPACK_DEBIAN_MAIN_PACKAGE_RECOMMENDS
  "graphviz, libz3-4, libabsl-dev, libprotobuf-dev, libdnnl-dev, libzip-dev, zlib1g-dev")
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "graphopt-cuda, g++")
# Debian has no package of a CUDA Toolkit this new, so none can be named.
set(CPACK_DEBIAN_CUDA_DESCRIPTION "The CUDA back end. It needs the CUDA Toolkit that it was built with.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "graphopt (= ${PROJECT_VERSION})")
include(CPack)
