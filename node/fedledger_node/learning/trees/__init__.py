"""Tree ensembles, grown from histograms that are summed over the banks."""
