# libedit comes with no CMake package. Defines EditLine::EditLine.

find_path(EditLine_INCLUDE_DIR histedit.h)
find_library(EditLine_LIBRARY edit)
include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(EditLine REQUIRED_VARS EditLine_LIBRARY EditLine_INCLUDE_DIR)
if(EditLine_FOUND AND NOT TARGET EditLine::EditLine)
    add_library(EditLine::EditLine UNKNOWN IMPORTED)
    set_target_properties(EditLine::EditLine PROPERTIES
        IMPORTED_LOCATION ${EditLine_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${EditLine_INCLUDE_DIR})
endif()
