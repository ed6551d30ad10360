# Removes stones, clods, and malformed or visibly defective tubers, at any size.
defects:
  others: {sensitivity: 50}
