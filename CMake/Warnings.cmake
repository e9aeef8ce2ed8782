function(keel_enable_warnings target)
    # Designated initializers that leave out defaulted members are how options are passed.
    target_compile_options(${target} PRIVATE
        "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
    set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${KEEL_WARNINGS_AS_ERRORS})
endfunction()
