# Defaults come from the schema, and every YAML file holds only differences.
# An experiment picks from these groups; `+scale` and the command line go on top, in that order.
defaults:
  - bytelatent_defaults
  - model: null
  - data: null
  - optim: null
  - distributed: null
  - eval: null
  - objective: next_token
  - launcher: local
  - _self_
