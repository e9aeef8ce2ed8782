# The toolchain and libraries that Scripts/build installs into .toolchain/.
name: keel
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Clang compiles the modules; GCC supplies libstdc++ and is nvcc's host compiler.
  - clangxx=20.1.8
  - gxx_linux-64=15.3.0
  - sysroot_linux-64=2.28
  - binutils=2.46.1
  - clang-tools=20.1.8
  - compiler-rt=20.1.8
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  # Libraries
  - catch2=3.16.0
  - cli11=2.7.2
  - cpp-httplib=0.43.2
  - dlpack=1.3
  - giflib=6.1.3
  - libhwy=1.4.0
  - libedit=3.1
  - libjpeg-turbo=3.2.0
  - libpng=1.6.59
  - libtiff=4.7.2
  - libutf8proc=2.11.3
  - libwebp-base=1.6.0
  - nlohmann_json=3.12.0
  - pcre2=10.47
  - protobuf-c=1.5.2
  - simdutf=8.2.0
  - zlib=1.3.2
  # The Python package, and what tests it and the server
  - python=3.12
  - jsonschema=4.26.0
  - nanobind=2.12.0
  - numpy=2
  - openai=2.29.0
  - patchelf=0.19.2
  - pytest=9.1.1
  - scikit-build-core=1.1.1
  # Starts ranks for the tests. Keel is built without it
  - mpich=5.0.2
  # Model downloads and the Python linters
  - huggingface_hub=1.32.0
  - mypy=1.20.0
  - ruff=0.16.9
