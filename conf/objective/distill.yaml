name: distill
