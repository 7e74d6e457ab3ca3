model_dtype: fp32
