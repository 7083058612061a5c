# Installs the C++ library, then builds and runs the examples against the installed copy alone.
function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

function(build source folder)
  run("${CMAKE_COMMAND}" -S "${source}" -B "${folder}" "-DCMAKE_PREFIX_PATH=${SCRATCH}/prefix"
      "-DCMAKE_CXX_COMPILER=${COMPILER}" "-DCMAKE_CXX_FLAGS=${FLAGS}" -DCMAKE_CXX_FLAGS_RELEASE=-O1)
  run("${CMAKE_COMMAND}" --build "${folder}" --parallel 2)
endfunction()

file(REMOVE_RECURSE "${SCRATCH}")
run("${CMAKE_COMMAND}" --install "${BUILD}" --component cpp --prefix "${SCRATCH}/prefix")
build("${EXAMPLE}" "${SCRATCH}/build")
run("${SCRATCH}/build/fit")
run("${SCRATCH}/build/check_gradients")

# The project that the manual shows, from the blocks whose fences name its files.
file(READ "${EXAMPLE}/../../docs/cpp.md" page)
foreach(name CMakeLists.txt main.cpp)
  if(NOT page MATCHES "```[a-z]+ ${name}\n([^`]+)```")
    message(FATAL_ERROR "docs/cpp.md shows no ${name}.")
  endif()
  file(WRITE "${SCRATCH}/manual/${name}" "${CMAKE_MATCH_1}")
endforeach()
build("${SCRATCH}/manual" "${SCRATCH}/manual/build")
run("${SCRATCH}/manual/build/trainer")

# What follows a letter here depends on the words before it, so only a model whose attention works can recite it.
set(verse "the tin is cut, the tin is bent, the rim is cut and the lid is sent. ")
string(REPEAT "${verse}" 8 text)
file(WRITE "${SCRATCH}/text.txt" "${text}")
execute_process(
  COMMAND "${SCRATCH}/build/llama" "${SCRATCH}/text.txt" --steps 150 --rows 4 --length 24 --width 32 --layers 1
          --temperature 0 --letters 100
  OUTPUT_VARIABLE sample ERROR_VARIABLE log ECHO_OUTPUT_VARIABLE ECHO_ERROR_VARIABLE COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCH "before: ([0-9.]+).*after: ([0-9.]+).*int8 weights: ([0-9.]+)" losses "${log}")
if(NOT (CMAKE_MATCH_1 GREATER 2.5 AND CMAKE_MATCH_2 LESS 0.3 AND CMAKE_MATCH_3 LESS 0.3))
  message(FATAL_ERROR "The held-out loss should fall from above 2.5 to below 0.3.")
endif()
string(SUBSTRING "${text}" 24 100 continuation)
if(NOT sample STREQUAL "${continuation}\n")
  message(FATAL_ERROR "The sample should be: ${continuation}")
endif()
