find_package(CLI11 REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_executable(graphopt_cli ${sources})
graphopt_configure(graphopt_cli)
set_target_properties(graphopt_cli PROPERTIES
  OUTPUT_NAME graphopt BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "$ORIGIN/../lib;$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")
target_compile_definitions(graphopt_cli PRIVATE GRAPHOPT_VERSION="${PROJECT_VERSION}")
target_link_libraries(graphopt_cli PRIVATE graphopt::runtime CLI11::CLI11 absl::strings)
install(TARGETS graphopt_cli)
