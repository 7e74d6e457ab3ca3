# On most CPUs, bf16 is several times slower than fp32.
compile: true
model_dtype: fp32
