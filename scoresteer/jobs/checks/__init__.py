"""The checks of `doctor`. Each returns an `Outcome`, or raises what training would have raised."""
