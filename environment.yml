# From the top of the checkout: micromamba create -f environment.yml (or conda env create -f environment.yml)
name: ortlab
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13
  - pip
  - pip:
      - --editable .[transformers]
