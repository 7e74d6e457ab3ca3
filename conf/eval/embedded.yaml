# Tasks made from the embedded corpus's held-out text. They need no network.
harness:
  tasks: [python_docs_perplexity, python_docs_next_word, python_code_line_end]
validation:
  max_steps: 64
prompts: ["def is_"]
