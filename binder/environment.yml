channels:
  - conda-forge
dependencies:
  - python=3.14
  - nodejs=26
  - pip
