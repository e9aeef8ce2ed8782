add_test(NAME keel-python COMMAND Python::Interpreter -m pytest -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(keel-python PROPERTIES ENVIRONMENT PYTHONPATH=${PROJECT_BINARY_DIR}/python TIMEOUT 600)
