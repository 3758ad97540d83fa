"""Training algorithms for each model family, which reach other banks only through `Federation`."""
