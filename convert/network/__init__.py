"""The transformer, written once against `Ops`, and its graphs in both layouts."""
