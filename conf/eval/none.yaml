validation: null
