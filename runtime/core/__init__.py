"""What every layer shares: requests, options, the step interface, errors and limits."""
