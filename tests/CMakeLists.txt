find_package(CUDAToolkit QUIET)
find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
include(GoogleTest)

add_subdirectory(fuzz)

file(GLOB sources CONFIGURE_DEPENDS
  ir/*.cc patterns/*.cc kernels/*.cc runtime/*.cc support/*.cc)
add_executable(graphopt_tests ${sources})
graphopt_configure(graphopt_tests)
# The tests' own code takes far longer to optimize than to run.
target_compile_options(graphopt_tests PRIVATE -O0)
target_compile_definitions(graphopt_tests PRIVATE
  GRAPHOPT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures"
  $<$<TARGET_EXISTS:graphopt_cuda>:GRAPHOPT_HAVE_CUDA>)
target_link_libraries(graphopt_tests PRIVATE
    graphopt::runtime graphopt::kernels graphopt_fuzz_readers absl::strings absl::flat_hash_map absl::flat_hash_set
  graphopt::openmp GTest::gmock GTest::gtest_main)
if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
  # A sanitized process takes longer to start than most tests take to run, so they share a few.
  # Left out are the longest sweeps, searches and proofs, whose code shorter tests also run.
  string(JOIN : left_out StandIn.* TorchCases*/cuda* On/OnePassValues*/cuda* On/Fp8Recipes*/cuda*
    On/Guesses*/cuda* Recipes/OnePassPlan.* RightRule*/DeMorgan RightRule*/LargeShape RightRule*/LeakyRelu
    ProverMeanings.AreTheReferences* Prover.SaysWhy* Prover.FindsCounter* Search.DoesNotPass*
    RuleCheck.FailsARuleThatNever*)
  foreach(shard RANGE 15)
    add_test(NAME Shard${shard} COMMAND graphopt_tests --gtest_filter=-${left_out})
    # LLVM's OpenMP leaks when a team that it has kept grows, so it keeps none.
    set_tests_properties(Shard${shard} PROPERTIES
      ENVIRONMENT "GTEST_TOTAL_SHARDS=16;GTEST_SHARD_INDEX=${shard};KMP_HOT_TEAMS_MAX_LEVEL=0")
  endforeach()
else()
  gtest_discover_tests(graphopt_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_FILTER -StandIn.*)
endif()

# The stand-in has the signatures of CUDA 13.
if(TARGET graphopt_cuda AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
  add_subdirectory(stand_in)
  # Those left out have many kernels and no new library call, and run on cuda-emu.
  gtest_discover_tests(graphopt_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    TEST_FILTER */cuda:StandIn.*-On/OnePassValues.*:On/GroupedProducts.AreConv*:On/Guesses.Never* TEST_PREFIX stand_in.
    PROPERTIES ENVIRONMENT LD_PRELOAD=$<TARGET_FILE:graphopt_stand_in>
      ENVIRONMENT_MODIFICATION GRAPHOPT_REQUIRE_GPU=set:1)
  add_test(NAME stand_in.Command COMMAND Python3::Interpreter
    ${CMAKE_CURRENT_SOURCE_DIR}/stand_in/command_test.py $<TARGET_FILE:graphopt_cli>
    $<TARGET_FILE:graphopt_tests> $<TARGET_FILE:graphopt_stand_in>)
endif()

# Alone, so that ThreadSanitizer need not build the other tests.
add_executable(graphopt_threads_test EXCLUDE_FROM_ALL
  support/environment.cc support/random_graph.cc support/support.cc runtime/threads_test.cc)
graphopt_configure(graphopt_threads_test)
target_compile_definitions(graphopt_threads_test PRIVATE
  GRAPHOPT_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_libraries(graphopt_threads_test PRIVATE
  graphopt::runtime absl::strings GTest::gmock GTest::gtest_main)

add_test(NAME BuiltinRules COMMAND graphopt_cli rules check)
add_test(NAME Command COMMAND Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/cli/command_test.py $<TARGET_FILE:graphopt_cli>)
add_test(NAME Durability COMMAND Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/cli/durability_test.py $<TARGET_FILE:graphopt_cli>)
add_test(NAME Tutorial COMMAND Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/cli/tutorial_test.py $<TARGET_FILE:graphopt_cli>
  ${PROJECT_SOURCE_DIR}/docs/tutorial.md)
add_test(NAME Docs COMMAND Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/cli/docs_test.py $<TARGET_FILE:graphopt_cli>)
add_test(NAME Fp8Training COMMAND
  ${PROJECT_SOURCE_DIR}/examples/train_fp8.sh $<TARGET_FILE:graphopt_cli> --device cpu)
add_test(NAME Pictures COMMAND Python3::Interpreter
  ${CMAKE_CURRENT_SOURCE_DIR}/cli/pictures_test.py $<TARGET_FILE:graphopt_cli>)
add_test(NAME ListOfRules COMMAND Python3::Interpreter
  ${PROJECT_SOURCE_DIR}/tools/dev/list_rules.py $<TARGET_FILE:graphopt_cli> --check)
# The longest start first.
set_tests_properties(ListOfRules PROPERTIES COST 200)
set_tests_properties(BuiltinRules PROPERTIES COST 60)
