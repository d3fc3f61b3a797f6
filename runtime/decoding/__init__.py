"""Options, score filters, search strategies and the loop that drives them."""
