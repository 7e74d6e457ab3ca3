# The help topics and the standard library of the Python that runs this.
root_dir: embedded://corpus
sources:
  python_docs: 0.25
  python_code: 0.75
