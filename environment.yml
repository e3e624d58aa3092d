# From the checkout:  micromamba create -f environment.yml  (or conda env create)
name: ttskit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.13
  - numpy=2.4
  - pyarrow=25
  - jupyterlab=4.6
  - ipywidgets=8.1
  - matplotlib-base=3.11
  - nbval=0.11
  - pysoundfile=0.14
  - soxr-python=1.1
  - anyascii
  - anywidget
  - filelock
  - fsspec
  - platformdirs
  - rapidfuzz
  - safetensors
  - tqdm
  - pip
  - pip:
      - --editable .
