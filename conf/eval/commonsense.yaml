harness:
  tasks:
    - hellaswag
    - {task: boolq, dataset_kwargs: {trust_remote_code: true}}
    - piqa
    - {task: social_iqa, dataset_kwargs: {trust_remote_code: true}}
    - winogrande
    - openbookqa
    - arc_easy
    - arc_challenge
    - race
    - commonsense_qa
    - copa
validation:
  max_steps: 1000
generator:
  max_tokens: 16384
  dtype: bf16
