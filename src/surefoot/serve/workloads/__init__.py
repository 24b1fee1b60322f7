"""Files of a user's own requests, as `audit` and `bench` send them."""
