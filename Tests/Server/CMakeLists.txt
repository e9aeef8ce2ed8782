keel_python_test(keel-serve "jsonschema, openai, pytest" ${pytest} ${CMAKE_CURRENT_SOURCE_DIR})
keel_python_test(keel-serve-soak sys ${CMAKE_CURRENT_SOURCE_DIR}/soak.py 3)
