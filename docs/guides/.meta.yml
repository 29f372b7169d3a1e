search:
  boost: 2
