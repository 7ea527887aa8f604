# Builds the CUDA kernel library where nvcc is present, and nothing where it is not.
cmake_minimum_required(VERSION 3.22)
project(mapsam_kernels LANGUAGES NONE)

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No working nvcc: the masked attention kernel is not built")
  return()
endif()
enable_language(CUDA)

# Turing to Hopper and Orin (87); the PTX serves later GPUs.
set(architectures 75-real 80-real 86-real 87-real 89-real 90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100-real 120-real)  # Blackwell
elseif(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(STATUS "nvcc is older than 11.8: the masked attention kernel is not built")
  return()
endif()

add_library(mapsam_kernels SHARED kernels/masked_attention.cu)
set_target_properties(mapsam_kernels PROPERTIES
  CUDA_ARCHITECTURES "${architectures}"
  CUDA_RUNTIME_LIBRARY Static  # A station then needs the driver alone.
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden)
install(TARGETS mapsam_kernels
  LIBRARY DESTINATION mapsam_runtime/backends/cuda
  RUNTIME DESTINATION mapsam_runtime/backends/cuda)
