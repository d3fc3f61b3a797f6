"""A bundle's folder and manifest, its probe, and Optimum's folders."""
