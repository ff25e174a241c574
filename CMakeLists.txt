# The compiled core of cpu-vectorised: one library for each instruction set, from the same source.
cmake_minimum_required(VERSION 3.18)
project(qtool LANGUAGES NONE)

include(CheckLanguage)
check_language(C)
if(NOT CMAKE_C_COMPILER)
  message(WARNING "There is no C compiler: qtool is installed without cpu-vectorised.")
  return()
endif()
enable_language(C)
if(NOT CMAKE_C_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(WARNING "The core needs GCC or Clang: qtool is installed without cpu-vectorised.")
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# No flag here changes a result. The last two let loops with rounding and selects vectorise: the
# core reads neither errno nor the exception flags.
add_compile_options(-Wall -Wextra -fno-fast-math -ffp-contract=off -fno-math-errno -fno-trapping-math)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  # Copying loops stay vector loops, and branches stay in a form that turns into selects.
  add_compile_options(-fno-tree-loop-distribute-patterns -fno-thread-jumps -fno-split-paths)
else()
  # Two early passes would spoil loops for the vectoriser: one takes a loop's first load from the
  # store before it, and the other unrolls a loop over lanes. LLVM does not promise these options.
  set(keep_loops "-mllvm -enable-load-in-loop-pre=false -mllvm -unroll-full-max-count=3")
  include(CheckCCompilerFlag)
  check_c_compiler_flag("${keep_loops}" CLANG_KEEPS_LOOPS)
  if(CLANG_KEEPS_LOOPS)
    add_compile_options("SHELL:${keep_loops}")
  endif()
  add_compile_options(-Wno-pass-failed) # a few rare loops stay scalar
endif()

set(suffix .so)
if(WIN32)
  set(suffix .dll)
  add_link_options(-static) # so that it needs none of mingw-w64's own libraries
  if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
    # GCC spills wide vectors as if Windows' stack were aligned for them, which it is not.
    add_compile_options(-Wa,-muse-unaligned-vector-move)
  endif()
endif()

set(strip_sources
    quantize.c dequantize.c ranges.c costs.c fit.c histogram.c cast.c stage.c wide.c strip.c walk.c core.c
    traffic.c round_tile.c ggml.c grid_tile.c look_up.c)
list(TRANSFORM strip_sources PREPEND qtool/native/)

# An editable install imports qtool from the checkout, so the libraries must lie there.
set(destination qtool/native)
if(SKBUILD_STATE STREQUAL "editable")
  set(destination ${CMAKE_CURRENT_SOURCE_DIR}/qtool/native)
endif()

# A library with the product and convolution built for `isa`, and the other kernels for `strips`.
function(add_core isa strips)
  if(isa STREQUAL strips)
    add_library(strips-${isa} OBJECT ${strip_sources})
    target_compile_options(strips-${isa} PRIVATE ${ARGN})
  endif()
  add_library(core-${isa} MODULE
              qtool/native/product.c qtool/native/convolve.c $<TARGET_OBJECTS:strips-${strips}>)
  target_compile_options(core-${isa} PRIVATE ${ARGN})
  target_link_libraries(core-${isa} PRIVATE m)
  set_target_properties(core-${isa} PROPERTIES PREFIX "" SUFFIX ${suffix})
  install(TARGETS core-${isa} LIBRARY DESTINATION ${destination})
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  set(avx2 -mavx2 -mfma -mf16c -mbmi2)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_core(baseline baseline)
  add_core(avx2 avx2 ${avx2})
  add_core(avx512 avx512 ${avx512})
  add_core(avx512-vnni avx512 ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_core(neon neon)
  add_core(neon-dot neon -march=armv8.2-a+dotprod)
else()
  add_core(baseline baseline)
endif()
