"""What outlasts a proxy and is shared by its workers: sums, guards, controls and any text that is kept."""
