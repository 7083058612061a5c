# Four layers, each a target that links only the one before it: tinsmith (core, cpu, api), tinsmith_gpu, tinsmith_ops
# (dispatch, ops) and tinsmith_torch. tinsmith_data and tinsmith_replay stand apart, and only the last links them.

function(tinsmith_sources variable)
  file(GLOB found CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" ${ARGN})
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# Parsing the system's headers takes most files longer than the rest does. Ours stay out, since the compiler would not
# warn of what is precompiled. A compiler cache gains more, and does not store what uses such a header.
function(tinsmith_precompile target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    target_precompile_headers(${target} PRIVATE ${ARGN})
  endif()
endfunction()
set(usual_headers <algorithm> <array> <cmath> <functional> <optional> <span> <stdexcept> <string> <variant> <vector>)

# The CPU core, which needs neither Python nor torch.
find_package(Threads REQUIRED)
tinsmith_sources(core_sources core/*.cpp cpu/*.cpp disk/*.cpp api/*.cpp)
add_library(tinsmith STATIC ${core_sources})
add_library(tinsmith::tinsmith ALIAS tinsmith)
target_include_directories(tinsmith
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>"
  PRIVATE .)
target_compile_features(tinsmith PUBLIC cxx_std_20)
target_link_libraries(tinsmith PRIVATE Threads::Threads)
tinsmith_precompile(tinsmith ${usual_headers})

# cpu/kernels/ is compiled once per instruction set, and nothing else gets those flags.
tinsmith_sources(lane_sources cpu/kernels/*.cpp)
function(tinsmith_instruction_set name header)
  add_library(tinsmith_${name} OBJECT ${lane_sources})
  target_include_directories(tinsmith_${name} PRIVATE . "${PROJECT_SOURCE_DIR}/include")
  target_compile_definitions(tinsmith_${name} PRIVATE TS_LANES=${name} TS_LANES_HEADER="cpu/simd/${name}.h")
  # Kernels fuse their multiply-adds by name. GCC 12 warns of uninitialised values inside its own intrinsics.
  target_compile_options(tinsmith_${name} PRIVATE ${ARGN} -ffp-contract=off -fno-math-errno
                         "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  tinsmith_precompile(tinsmith_${name} <span> ${header})
  target_sources(tinsmith PRIVATE $<TARGET_OBJECTS:tinsmith_${name}>)
endfunction()

set(processor "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
tinsmith_instruction_set(generic <cstring>)
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  tinsmith_instruction_set(avx2 <immintrin.h> -mavx2 -mfma -mf16c)
  tinsmith_instruction_set(avx512 <immintrin.h> -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  # On x86, GCC leaves a loop's long chains of dependent instructions apart, and AMD's cores do not look far enough ahead.
  set_source_files_properties(cpu/kernels/update.cpp PROPERTIES COMPILE_OPTIONS
    "$<$<AND:$<CXX_COMPILER_ID:GNU>,$<STREQUAL:$<TARGET_PROPERTY:NAME>,tinsmith_avx2>>:-fschedule-insns;-fsched-pressure>")
elseif(processor MATCHES "^(aarch64|arm64)$")
  tinsmith_instruction_set(neon <arm_neon.h>)
endif()

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/tinsmith")
write_basic_package_version_file(tinsmith-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS tinsmith EXPORT tinsmith-targets COMPONENT cpp)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/tinsmith" TYPE INCLUDE COMPONENT cpp)
install(EXPORT tinsmith-targets NAMESPACE tinsmith:: DESTINATION "${package_dir}" COMPONENT cpp)
install(FILES "${PROJECT_SOURCE_DIR}/cmake/tinsmith-config.cmake"
              "${CMAKE_CURRENT_BINARY_DIR}/tinsmith-config-version.cmake" DESTINATION "${package_dir}" COMPONENT cpp)

# The GPU's interface, the CUDA device, and the device sources as text.
tinsmith_sources(device_sources core/*.h gpu/kernels/*.h)
add_custom_command(
  OUTPUT embedded.cpp
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${CMAKE_CURRENT_SOURCE_DIR}" "-DFILES=${device_sources}" -DOUTPUT=embedded.cpp
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${device_sources} "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  COMMENT "Embedding the device sources"
  VERBATIM)
tinsmith_sources(gpu_sources gpu/*.cpp gpu/cuda/*.cpp)
add_library(tinsmith_gpu STATIC EXCLUDE_FROM_ALL ${gpu_sources} "${CMAKE_CURRENT_BINARY_DIR}/embedded.cpp")
target_include_directories(tinsmith_gpu PUBLIC .)
target_link_libraries(tinsmith_gpu PUBLIC tinsmith ${CMAKE_DL_LIBS})

# Each ops/NAME.cpp defines register_NAME. A generated function calls them all, since a linker would drop the files of a
# static library that only register themselves.
tinsmith_sources(op_sources ops/*.cpp)
list(TRANSFORM op_sources REPLACE "^ops/(.*)\\.cpp$" "X(\\1)" OUTPUT_VARIABLE each_op)
list(JOIN each_op " " each_op)
configure_file(dispatch/all_ops.cpp.in all_ops.cpp @ONLY)
tinsmith_sources(dispatch_sources dispatch/*.cpp ops/*/*.cpp)
add_library(tinsmith_ops STATIC EXCLUDE_FROM_ALL ${op_sources} ${dispatch_sources}
            "${CMAKE_CURRENT_BINARY_DIR}/all_ops.cpp")
target_link_libraries(tinsmith_ops PUBLIC tinsmith_gpu)
tinsmith_precompile(tinsmith_ops ${usual_headers})

# The token store, and the packing of its rows.
tinsmith_sources(data_sources data/*.cpp)
add_library(tinsmith_data STATIC EXCLUDE_FROM_ALL ${data_sources})
target_include_directories(tinsmith_data PUBLIC .)
# GCC 12 warns of overlapping copies inside its own std::string.
target_compile_options(tinsmith_data PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)

# Tapes: reading one, and the lifetimes of its tensors.
tinsmith_sources(replay_sources replay/*.cpp)
add_library(tinsmith_replay STATIC EXCLUDE_FROM_ALL ${replay_sources})
target_include_directories(tinsmith_replay PUBLIC .)

if(TINSMITH_TORCH)
  tinsmith_sources(torch_sources torch/*.cpp)
  add_library(tinsmith_torch SHARED ${torch_sources})
  target_compile_definitions(tinsmith_torch PRIVATE TORCH_TARGET_VERSION=${TINSMITH_TORCH_ABI}
                             $<$<PLATFORM_ID:Darwin>:USE_MPS>)
  tinsmith_precompile(tinsmith_torch
    <torch/csrc/stable/library.h> <torch/csrc/stable/ops.h> <torch/csrc/stable/tensor.h>)
  target_link_libraries(tinsmith_torch PRIVATE tinsmith_ops tinsmith_data tinsmith_replay tinsmith_libtorch)
  # Python has loaded torch by the time it loads this, which is how libtorch is found wherever it lives. The path is
  # for the dynamic loader of macOS, which may want one all the same.
  if(APPLE)
    set_target_properties(tinsmith_torch PROPERTIES INSTALL_RPATH "@loader_path/../torch/lib")
  endif()
  install(TARGETS tinsmith_torch LIBRARY DESTINATION tinsmith COMPONENT python)
endif()
