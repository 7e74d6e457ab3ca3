# Dictionaries merge, so a file that replaces the mix includes this one first.
data:
  sources: null
  sources_after: null
