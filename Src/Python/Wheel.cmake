# What a wheel has besides the Python sources: the extension, installed as the program is, with the libraries that it
# needs and their licences.

find_program(KEEL_PATCHELF patchelf REQUIRED)
set(CMAKE_INSTALL_BINDIR keel)
set(CMAKE_INSTALL_LIBDIR keel/lib)
set(CMAKE_INSTALL_DATAROOTDIR keel/share)

set(rpath $ORIGIN/lib/keel)
if(KEEL_HAS_CUDA)
    cmake_path(GET CUDA_cublasLt_LIBRARY PARENT_PATH cublas_folder)
    string(APPEND rpath :${cublas_folder}:${CUDAToolkit_LIBRARY_DIR})
endif()
set_property(TARGET keel-python APPEND PROPERTY BUILD_RPATH ${rpath})  # Makes room for it.

install(CODE "set(built \"$<TARGET_FILE:keel-python>\")")
foreach(script IN ITEMS InstallProgram InstallLicences InstallWheel)
    configure_file(${PROJECT_SOURCE_DIR}/CMake/${script}.cmake.in ${script}.cmake @ONLY)
    install(SCRIPT ${CMAKE_CURRENT_BINARY_DIR}/${script}.cmake)
endforeach()
