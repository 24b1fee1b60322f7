"""What the long commands share: their replicas, a schedule over them, and progress."""
