# The system's GoogleTest, or else a download. A cross build points FETCHCONTENT_SOURCE_DIR_GTEST at its sources.
include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(GTest
  URL https://github.com/google/googletest/releases/download/v1.17.0/googletest-1.17.0.tar.gz
  URL_HASH SHA256=65fab701d9829d38cb77c14acdc431d2108bfdbf8979e40eb8ae567edf10b27c
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(tinsmith_tests ${test_sources})
target_link_libraries(tinsmith_tests PRIVATE tinsmith_ops tinsmith_data tinsmith_replay GTest::gtest_main)
target_compile_options(tinsmith_tests PRIVATE -Og)
target_precompile_headers(tinsmith_tests PRIVATE <gtest/gtest.h> <filesystem> <random>)
add_test(NAME core COMMAND tinsmith_tests)

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME find_package
    COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}" "-DEXAMPLE=${PROJECT_SOURCE_DIR}/examples/cpp"
            "-DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/consumer" "-DCOMPILER=${CMAKE_CXX_COMPILER}"
            "-DFLAGS=${CMAKE_CXX_FLAGS}" -P "${CMAKE_CURRENT_SOURCE_DIR}/find_package.cmake")
endif()

if(TARGET tinsmith_emulator_core)
  add_subdirectory(emulator)
endif()
