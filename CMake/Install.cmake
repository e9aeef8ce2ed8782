# Installs the CMake package, the manual and samples, the program and others' licences, and describes the archive.
# Src/ installs the library.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/Keel)
install(EXPORT KeelTargets NAMESPACE Keel:: DESTINATION ${package_folder} CXX_MODULES_DIRECTORY Modules)
configure_file(CMake/KeelConfig.cmake.in Package/KeelConfig.cmake @ONLY)
write_basic_package_version_file(Package/KeelConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/Package/ DESTINATION ${package_folder})
install(DIRECTORY Docs Samples DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/Keel)
install(FILES CHANGELOG.md README.md DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/Keel)

if(KEEL_BUILD_PROGRAMS)
    file(RELATIVE_PATH program_to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/keel)
    set(rpath $ORIGIN/${program_to_libraries})
    if(KEEL_HAS_CUDA)
        cmake_path(GET CUDA_cublasLt_LIBRARY PARENT_PATH cublas_folder)
        string(APPEND rpath :${cublas_folder}:${CUDAToolkit_LIBRARY_DIR})
    endif()
    # This makes room for the installed path. install(TARGETS) would pad with empty entries instead, and the program in
    # the build folder would then load libraries from the working directory.
    set_property(TARGET keel-cli APPEND PROPERTY BUILD_RPATH ${rpath})

    configure_file(CMake/InstallProgram.cmake.in InstallProgram.cmake @ONLY)
    install(CODE "set(built \"$<TARGET_FILE:keel-cli>\")")
    install(SCRIPT ${PROJECT_BINARY_DIR}/InstallProgram.cmake)
endif()

configure_file(CMake/InstallLicences.cmake.in InstallLicences.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/InstallLicences.cmake)

if(PROJECT_IS_TOP_LEVEL)
    set(device cpu)
    if(KEEL_HAS_CUDA)
        set(device cuda${CUDAToolkit_VERSION_MAJOR})
    endif()
    string(TOLOWER keel-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}-${device}
        CPACK_PACKAGE_FILE_NAME)
    set(CPACK_GENERATOR TGZ)
    set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
    set(CPACK_STRIP_FILES ON)
    set(CPACK_VERBATIM_VARIABLES ON)
    include(CPack)
endif()
