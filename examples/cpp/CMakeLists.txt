cmake_minimum_required(VERSION 3.24)
project(tinsmith_examples LANGUAGES CXX)
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_package(tinsmith REQUIRED)

add_executable(fit fit.cpp)
target_link_libraries(fit PRIVATE tinsmith::tinsmith)

add_library(model STATIC llama/attention.cpp llama/block.cpp llama/matrix.cpp llama/model.cpp)
target_link_libraries(model PUBLIC tinsmith::tinsmith)

# Accelerate on macOS. Without a BLAS, plain loops take its place.
find_package(BLAS QUIET)
if(BLAS_FOUND)
  target_compile_definitions(model PRIVATE HAS_BLAS)
  target_link_libraries(model PRIVATE BLAS::BLAS)
endif()

add_executable(llama llama/main.cpp)
target_link_libraries(llama PRIVATE model)
add_executable(check_gradients llama/check_gradients.cpp)
target_link_libraries(check_gradients PRIVATE model)
